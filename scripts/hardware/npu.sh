# shellcheck shell=bash
# What check_hardware.sh does only for an Ascend NPU. Source CANN's set_env.sh first.

export APEX_NPU_EXT=1 APEX_CUDA_EXT=0

# The conformance step has run those cases. torch_npu's warnings differ from version to version.
TEST_OPTIONS+=(-k "on_device and not conforms and not test_triton" -W default)

# The layers' cases go beyond the kernels' limits on purpose. The report lists each fallback.
step_conformance() { python -m apex_adapt.conformance "$PROFILE"; }

describe_device() {
  command -v npu-smi >/dev/null && npu-smi info
  python -m pip list 2>/dev/null | grep -i '^torch\|^triton'
  echo "CANN: ${ASCEND_HOME_PATH:-not sourced}"
}

DEVICE_STEPS+=(triton without_triton redirect)

# Every kernel is compiled and run. One that fails its trial is an error here, and no fallback.
step_triton() {
  python -m pip show --quiet triton-ascend || { echo "Skipped: triton-ascend is not installed." && return; }
  python -m pytest -q -rs -W default tests/backends/npu/on_device/test_triton.py
}

step_without_triton() {
  printf 'extends: %s\ntriton: false\n' "$PROFILE" >"$VENV/without_triton.yaml"
  python -m apex_adapt.conformance "$VENV/without_triton.yaml"
}

step_redirect() { python -m apex_adapt_cli run tests/compat/scripts/written_for_cuda.py; }
