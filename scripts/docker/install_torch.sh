#!/usr/bin/env bash
# An image's step: install_torch.sh DEVICE VENV makes VENV, with torch $TORCH_VERSION in it.
# torch comes from $TORCH_INDEX, or from pip's own index if that is empty.
set -euo pipefail
device=$1 venv=$2

# Each post release of torch_npu is for another CANN. These are Huawei's pairs.
declare -A TORCH_NPU_FOR=(
  [9.1.0]="2.7.1.post8 2.9.0.post6 2.10.0.post4 2.11.0 2.12.0"
  [9.0.0]="2.7.1.post4 2.8.0.post4 2.9.0.post2 2.10.0"
  [8.5.0]="2.7.1.post2 2.8.0.post2 2.9.0"
)
declare -A TRITON_FOR=([9.1.0]=3.2.2 [9.0.0]=3.2.1 [8.5.0]=3.2.0)

paired_torch_npu() {
  local release
  [ -n "${CANN_VERSION:-}" ] || { echo "$TORCH_VERSION" && return; }
  for release in ${TORCH_NPU_FOR[$CANN_VERSION]:-}; do
    [ "${release%.post*}" != "$TORCH_VERSION" ] || { echo "$release" && return; }
  done
  echo "No torch_npu is known for torch $TORCH_VERSION with CANN $CANN_VERSION. Choose from" \
    "${TORCH_NPU_FOR[$CANN_VERSION]:-the CANN releases ${!TORCH_NPU_FOR[*]}}, or set TORCH_NPU_VERSION." >&2
  return 2
}

[ "$device" != npu ] || torch_npu=${TORCH_NPU_VERSION:-$(paired_torch_npu)}
triton=${TRITON_VERSION:-${TRITON_FOR[${CANN_VERSION:-none}]:-}}

# CANN's operator compiler needs the packages that its image has beside Python.
python3 -m venv --system-site-packages "$venv"
pip_install() { "$venv/bin/python" -m pip install --quiet --no-cache-dir "$@"; }

pip_install "torch==$TORCH_VERSION" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
pip_install numpy pyyaml
if [ "$device" = npu ]; then
  pip_install "torch-npu==$torch_npu"
  # Triton builds its launchers with pybind11, which it does not ask for itself.
  [ -z "$triton" ] ||
    pip_install ${TRITON_INDEX:+--extra-index-url "$TRITON_INDEX"} pybind11 "triton-ascend==$triton"
fi
