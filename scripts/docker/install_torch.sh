#!/usr/bin/env bash
# An image's step: install_torch.sh DEVICE VENV makes VENV, with torch $TORCH_VERSION in it.
# torch comes from $TORCH_INDEX, or from pip's own index if that is empty.
set -euo pipefail
device=$1 venv=$2

# CANN's operator compiler needs the packages that its image has beside Python.
python3 -m venv --system-site-packages "$venv"
pip_install() { "$venv/bin/python" -m pip install --quiet --no-cache-dir "$@"; }

pip_install "torch==$TORCH_VERSION" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
pip_install numpy pyyaml
if [ "$device" = npu ]; then
  # Exactly, since each post release of torch_npu is for another CANN.
  pip_install "torch-npu==${TORCH_NPU_VERSION:-$TORCH_VERSION}"
fi
