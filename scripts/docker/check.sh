#!/usr/bin/env bash
# An image's last step: check.sh DEVICE fails unless the kernels of the `python` on the PATH work.
# A build has no accelerator, so the CPU kernels are run and the device's are only looked for.
set -euo pipefail
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 # torch_npu may not load without its driver
profile=$(mktemp --suffix=.yaml)
trap 'rm "$profile"' EXIT
printf 'extends: cpu\nstrict: true\n' >"$profile" # a fallback would pass the suite too

# torch builds C for Triton's launchers, and C++ for torch.compile.
headers=$(python -I -c 'import sysconfig; print(sysconfig.get_path("include"))')
for compiler in "gcc -x c" "g++ -x c++"; do
  $compiler -shared -fPIC -I "$headers" -o /dev/null - <<<'#include <Python.h>' ||
    { echo "torch needs ${compiler%% *}, with the headers of C and Python." >&2 && exit 1; }
done

python -I -m apex_adapt.conformance "$profile"
python -I -c 'from apex import amp'
python -I -c 'import importlib.util as u, sys
if not u.find_spec(f"apex_adapt_backends.{sys.argv[1]}._kernels"):
    sys.exit(f"The {sys.argv[1]} extension is missing.")' "$1"

# Triton's kernels are compiled on the chip, so here they are only imported.
[ "$1" != npu ] || python -I -c 'import importlib.util as u, sys
if not u.find_spec("apex_adapt_npu_kernels"):
    sys.exit("The Triton kernels are missing.")
if u.find_spec("triton"):
    import apex_adapt_npu_kernels.update, apex_adapt_npu_kernels.logit_loss'
