#!/usr/bin/env bash
# Sets up .venv-trainers, with the current releases of the trainers and of the models' libraries.
# It is an environment of its own because the others hold the older releases that use apex.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$ROOT"
set_up test

borrow_into .venv-trainers
.venv-trainers/bin/python -m pip install --quiet --no-deps --no-compile --requirement .ci/trainers.txt

# These lie off the path, until a test puts them before the current ones.
rm -rf .venv-trainers/oldest
.venv-trainers/bin/python -m pip install --quiet --no-deps --no-compile \
  --target .venv-trainers/oldest --requirement .ci/trainers_oldest.txt

# PyPI's torchvision is built for another torch, and would fail to import as it registers fakes for
# the ops that it could not load. Lightning and timm import it, but call none of those.
: >"$(site_of .venv-trainers)/torchvision/_meta_registrations.py"
