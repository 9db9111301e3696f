#!/usr/bin/env bash
# Sets everything up and runs pytest, with any arguments passed on. Without --exhaustive, each test
# runs in a few of its cases.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

[[ " $* " = *" --exhaustive "* ]] || set -- --cases=4 "$@"
set_up test
cd "$ROOT"
exec "$VENV/bin/python" -m pytest "$@"
