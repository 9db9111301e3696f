# shellcheck shell=bash
# What check_hardware.sh does only for an NVIDIA GPU.

export APEX_CUDA_EXT=1
# Building for just the GPUs at hand is several times quicker.
if [ -z "${TORCH_CUDA_ARCH_LIST:-}" ] && command -v nvidia-smi >/dev/null; then
  TORCH_CUDA_ARCH_LIST=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u | xargs)
  export TORCH_CUDA_ARCH_LIST
fi

TEST_OPTIONS+=(tests/compat tests/profiler -m gpu)
DEVICE_STEPS+=(sanitizer)
BENCHMARKS+=(gpt2 billion layer_calls)
"${PYTHON:-python3}" -c 'import transformers' 2>/dev/null && BENCHMARKS+=(whole_step_billion)

describe_device() {
  nvidia-smi --query-gpu=name,compute_cap,memory.total,driver_version --format=csv
}

# Without torch's caching allocator each tensor is an allocation of its own, with its own bounds.
step_sanitizer() {
  local tool status=0
  for tool in memcheck racecheck synccheck; do
    PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      APEX_ADAPT_PROFILE=$STRICT \
      compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=apex_adapt \
      "$VENV/bin/python" -m tests.backends.cuda.sanitized_run || status=1
  done
  return $status
}
