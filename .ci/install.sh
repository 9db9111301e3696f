#!/usr/bin/env bash
# Called by .ci/run: the images' steps, and the oldest Python with the oldest torch.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

hadolint scripts/docker/*.Dockerfile

# The CPU kernels do not depend on the Python, so they are compiled once. The CUDA kernels that are
# built here never run, so they need no optimising.
export NVCC_APPEND_FLAGS=--Ofast-compile=max
export CXX="bash '$PWD/tests/scripts/caching_compiler.sh'" OBJECT_CACHE=${OBJECT_CACHE:-$work}

# Each image's steps, without a container. All take the CPU build of torch, the one that is small.
TORCH_VERSION=$(sed -n 's/^ARG TORCH_VERSION=//p' scripts/docker/cpu.Dockerfile)
export TORCH_VERSION
for device in cpu cuda npu; do
  bash scripts/docker/install_torch.sh "$device" "$work/venv"
  TORCH_CUDA_ARCH_LIST=9.0 bash scripts/docker/install_apex_adapt.sh "$device" "$work/venv"
  PATH=$work/venv/bin:$PATH bash scripts/docker/check.sh "$device"
  "$work/venv/bin/python" -m pip uninstall --quiet --yes apex-adapt apex
done
unset TORCH_VERSION

# The CPU kernels do not depend on torch either, so a test that runs on both takes `reference` only.
export APEX_ADAPT_TESTS="amp combine conformance dispatch gradients layers optimizers storage"
PYTEST_ADDOPTS="-k 'not [cpu and not -cpu' --cases=4" bash scripts/test_versions.sh 3.8:2.4
