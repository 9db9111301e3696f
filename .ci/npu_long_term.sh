#!/usr/bin/env bash
# Sets up .venv-npu-lts, in which the Ascend tests run torch_npu's long-term version, 2.7.1.
# Its torchvision is also the one that the tests of the portable detection ops use.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$ROOT"
set_up test

prefix=$ROOT/.venv-npu-lts
python=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')

# torch_npu needs a CPU build of torch, and PyPI has none of 2.7.1. Later builds of conda-forge's
# have pybind11 3, whose types torch_npu cannot see.
[ -x "$prefix/bin/python" ] ||
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "python=$python" 'pytorch=2.7.1=cpu_generic*_2' 'torchvision=0.22.*=cpu*' numpy pip
"$prefix/bin/python" -m pip install --quiet --no-deps torch-npu==2.7.1
site=$(site_of "$prefix")
echo "import site; site.addsitedir('$(site_of "$VENV")')" >"$site/borrowed.pth"

# pybind11 shares types only between modules that name the same g++ ABI. The two ABIs differ in
# the mangling of rare templates alone, so torch_npu's is renamed to that of conda-forge's torch.
LC_ALL=C sed --in-place 's/_libstdcpp_cxxabi1016/_libstdcpp_cxxabi1018/g' \
  "$site"/torch_npu/{lib/libtorch_npu.so,_C.*.so}
