#!/usr/bin/env bash
# Checks a backend on real hardware, offline, and writes one report.
#
#   bash scripts/check_hardware.sh PROFILE [STEP...]
#
# PROFILE is a shipped name or a path, such as cuda or cpu. The steps are build, conformance, tests,
# parallel, the backend's own (sanitizer, for cuda) and benchmarks; by default all of them run.
#
# $PYTHON (python3) must have torch, pyyaml, numpy, pytest, setuptools, pybind11 and ninja. Nothing
# is downloaded, and nothing is installed outside the checkout. The report goes to $REPORT
# (build/hardware-report.md). The exit status is 1 if a step failed.
#
# A backend NAME joins in through scripts/hardware/NAME.sh, which may set build switches, add
# to DEVICE_STEPS, TEST_OPTIONS and BENCHMARKS, and redefine describe_device.
# shellcheck disable=SC2329  # the steps are called by name
set -uo pipefail

PROFILE=${1:?usage: check_hardware.sh PROFILE [STEP...]}
shift
[ -f "$PROFILE" ] && PROFILE=$(realpath "$PROFILE")
REPORT=$(realpath -m "${REPORT:-$(dirname "${BASH_SOURCE[0]}")/../build/hardware-report.md}")

# The backend must be known before anything is built, so it is read from the YAML.
backend_of() {
  local file=$2/$1 backend parent
  [[ $1 = /* ]] && file=$1
  [ -f "$ROOT/configs/$1.yaml" ] && file=$ROOT/configs/$1.yaml
  [ -f "$file" ] || return
  backend=$(sed -nE 's/^backend: *([^ #]+).*/\1/p' "$file" | tr -d "\"'")
  parent=$(sed -nE 's/^extends: *([^ #]+).*/\1/p' "$file" | tr -d "\"'")
  if [ -n "$backend" ]; then
    echo "$backend"
  elif [ "${3:-0}" -lt 16 ]; then
    backend_of "${parent:-reference}" "$(dirname "$file")" $((${3:-0} + 1))
  fi
}

export APEX_ADAPT_VENV=${APEX_ADAPT_VENV:-$(dirname "${BASH_SOURCE[0]}")/../.venv-hardware}
APEX_ADAPT_VENV=$(realpath -m "$APEX_ADAPT_VENV")
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$ROOT" || exit
BACKEND=$(backend_of "$PROFILE" "$ROOT")
if [ -z "$BACKEND" ]; then
  echo "$PROFILE is neither a profile in configs/ nor a YAML file that leads to a backend." >&2
  exit 2
fi

export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export APEX_ADAPT_HARDWARE=$BACKEND # a test that needs this device fails rather than skips
STRICT=$VENV/strict.yaml            # the profile, with every fallback an error
DEVICE_STEPS=()
TEST_OPTIONS=()
BENCHMARKS=(large small narrow step scaling against_fp32 layers cross_entropy_memory head_loss
  contrib_kernels muon weight_ema)

python() { "$VENV/bin/python" "$@"; }

describe_device() { lscpu | grep 'Model name'; }

step_build() {
  python -m pip install --no-index --no-deps --no-build-isolation --editable . &&
    APEX_ADAPT_PROFILE=$STRICT python -c 'import apex_adapt; print(apex_adapt.explain())'
}

step_conformance() { python -m apex_adapt.conformance "$STRICT"; }

step_tests() { python -m pytest -q -rs "tests/backends/$BACKEND" "${TEST_OPTIONS[@]}"; }

# Ranks that outnumber the devices share them over gloo. A world of 1 then still tries the library.
step_parallel() {
  local size status=0
  for size in 1 2; do
    APEX_ADAPT_TEST_WORLD=$size PYTORCH_NVML_BASED_CUDA_CHECK=1 \
      python -m pytest -q -rs -W default tests/parallel -k 'not larc' || status=1
  done
  return "$status"
}

step_benchmarks() {
  APEX_ADAPT_PROFILE=$STRICT python -m benchmarks "${BENCHMARKS[@]}" &&
    APEX_ADAPT_PROFILE=$STRICT python -m benchmarks rules_large rules_small
}

step_machine() {
  date -u
  git describe --always --dirty 2>/dev/null
  describe_device
  python -c 'import sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__)'
}

# shellcheck source=/dev/null
[ -f "scripts/hardware/$BACKEND.sh" ] && source "scripts/hardware/$BACKEND.sh"
STEPS=("$@")
[ $# -gt 0 ] || STEPS=(build conformance tests parallel "${DEVICE_STEPS[@]}" benchmarks)
for step in "${STEPS[@]}"; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "There is no step named $step. Choose from: build conformance tests parallel" \
      "${DEVICE_STEPS[@]}" benchmarks >&2
    exit 2
  fi
done

[ -x "$VENV/bin/python" ] || create_venv || exit
printf 'extends: %s\nstrict: true\n' "$PROFILE" >"$STRICT"
mkdir -p "$(dirname "$REPORT")"

# The report is rewritten after each step, so that a run that is cut short leaves one too.
summary='' details='' status=0
for step in machine "${STEPS[@]}"; do
  echo "== $step"
  SECONDS=0 result=passed
  "step_$step" 2>&1 | tee "$VENV/step.log" || result=FAILED status=1
  summary+="| $step | $result | $SECONDS |"$'\n'
  details+=$'\n'"## $step"$'\n\n```\n'"$(tail -n 200 "$VENV/step.log")"$'\n```\n'
  printf '# apex-adapt on profile %s\n\n| Step | Result | Seconds |\n|---|---|---|\n%s%s' \
    "$PROFILE" "$summary" "$details" >"$REPORT"
  [ "$step $result" = "build FAILED" ] && break
done
printf '\n%sThe report is in %s\n' "$summary" "$REPORT"
exit $status
