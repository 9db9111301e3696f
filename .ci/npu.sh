#!/usr/bin/env bash
# Sets up .venv-npu, in which the Ascend tests run the real torch_npu over a simulated runtime.
# It is an environment of its own because torch_npu, without CANN, breaks `import torch`.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$ROOT"
set_up test

borrow_into .venv-npu
.venv-npu/bin/python -m pip install --quiet torch-npu==2.13.0

# This copy of the long-term version is read. npu_long_term.sh sets up one that runs.
[ -d .venv-npu/long-term ] ||
  .venv-npu/bin/python -m pip install --quiet --no-deps --no-compile \
    --target .venv-npu/long-term torch-npu==2.7.1

# Triton lies off the path, so that the backend is tested without it too. It has no later wheels.
if [ ! -d .venv-npu/triton ] && .venv-npu/bin/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then
  .venv-npu/bin/python -m pip install --quiet --no-deps --target .venv-npu/triton \
    triton-ascend==3.2.0 ascendnpu-ir==1.2.0
fi

APEX_CPP_EXT=0 APEX_CUDA_EXT=0 APEX_NPU_EXT=1 PYTHONWARNINGS=ignore .venv-npu/bin/python setup.py \
  --quiet build_ext --build-lib build/npu --build-temp build/npu/temp
