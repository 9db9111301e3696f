# shellcheck shell=bash
# Sourced by the other scripts. `set_up EXTRAS` leaves a virtual environment in $VENV that has
# apex-adapt installed from this checkout, and redoes that only when the build's inputs change.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${APEX_ADAPT_VENV:-$ROOT/.venv}

# Compiling the CUDA kernels takes a minute, which is wasted where there is no NVIDIA driver.
command -v nvidia-smi >/dev/null || export APEX_CUDA_EXT=${APEX_CUDA_EXT:-0}

create_venv() {
  local base=${PYTHON:-python3} torch_home
  "$base" -m venv "$VENV" || {
    echo "Could not create $VENV. Install Python 3.8 or later with venv, or set PYTHON." >&2
    rm -f "$VENV/bin/python"
    return 1
  }
  # A torch that is already installed is borrowed, with the packages beside it.
  if torch_home=$("$base" -c 'import importlib.util as u, os
print(os.path.dirname(os.path.dirname(u.find_spec("torch").origin)))' 2>/dev/null); then
    echo "Using the torch in $torch_home"
    echo "$torch_home" >"$(site_of "$VENV")/borrowed-torch.pth"
  fi
}

site_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Makes a second environment in $1, which borrows torch, this checkout and all else from $VENV.
borrow_into() {
  "$VENV/bin/python" -m venv --without-pip "$1"
  echo "import site; site.addsitedir('$(site_of "$VENV")')" >"$(site_of "$1")/borrowed.pth"
}

install_torch() {
  "$VENV/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' && return
  echo "Installing torch"
  "$VENV/bin/python" -m pip install --quiet \
    'torch==2.13.0; python_version >= "3.10"' 'torch; python_version < "3.10"'
}

fingerprint() (
  cd "$ROOT" || exit
  {
    pwd
    env | grep -E '^(APEX_[A-Z]+_EXT|CXX|CUDA_HOME|TORCH_CUDA_ARCH_LIST)=' | sort || true
    cat pyproject.toml setup.py build_support/*.py csrc_*/*.*
    find apex_adapt backends -name '*.so' | sort
  } | cksum
)

# A torch_npu that cannot load makes `import torch` fail too.
avoid_broken_torch_npu() {
  local problem
  "$VENV/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch_npu"))' || return 0
  problem=$("$VENV/bin/python" -c 'import apex_adapt' 2>&1) && return
  grep '^ImportError: torch cannot load' <<<"$problem" >&2 || return 0
  echo "Trying again with that setting." >&2
  export TORCH_DEVICE_BACKEND_AUTOLOAD=0
}

set_up() {
  local stamp=$VENV/installed-$1
  [ -x "$VENV/bin/python" ] || create_venv
  # The tests' packages include the demo's.
  if ! grep -qsxF "$(fingerprint)" "$stamp" "$VENV/installed-test"; then
    install_torch
    echo "Building apex-adapt, which takes a minute or more"
    "$VENV/bin/python" -m pip install --quiet --editable "${ROOT}[$1]"
    fingerprint >"$stamp"
  fi
  avoid_broken_torch_npu
}
