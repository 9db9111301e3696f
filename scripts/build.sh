#!/usr/bin/env bash
# Builds the sdist, and from it a wheel for each Python, in a temporary folder. Try --help.
set -euo pipefail
ROOT=$(CDPATH='' cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.." && pwd)
# shellcheck source=scripts/interpreters.sh
source "$ROOT/scripts/interpreters.sh"

usage() {
  cat <<HELP
usage: bash scripts/build.sh [--python=3.X[,3.Y...]] [--device=auto|cpu|cuda|npu] [--output=DIR]

Builds the sdist, a wheel for each Python, and one for all that provides \`import apex\`.

--python  Any of ${SUPPORTED_PYTHONS[*]}; "all"; or the path of an interpreter. Separate several
          with commas or spaces, or repeat the option. A version is looked for on the PATH, then
          through pyenv, uv and conda. Default: python3.
--device  The extensions to build. The build fails if one of them does.
            cpu   The CPU kernels. Needs a C++17 compiler with OpenMP.
            cuda  Also the CUDA kernels, for the GPUs in TORCH_CUDA_ARCH_LIST, or else for all.
                  Downloads nvcc if there is none. Needs no GPU.
            npu   Also the Ascend extension, for Python 3.9 and later. It is tied to one release
                  of torch_npu: see --torch. Needs no NPU, and no CANN.
            auto  cuda if nvidia-smi is on the PATH, npu if npu-smi is, else cpu. The default.
--torch   For npu: the release of torch and torch_npu to download and build against. Default: the
          ones that the interpreter has, or else 2.13.0 (2.7.1 on Python 3.9).
--output  Where the files go. Default: dist/ in the checkout.
HELP
}

fail() {
  echo "$*" >&2
  exit 2
}

parse_arguments() {
  local option='' value words
  WANTED=() DEVICE=auto TORCH='' OUTPUT=$ROOT/dist
  while [ $# -gt 0 ]; do
    case $1 in
      -h | --help) usage && exit ;;
      --*=*) option=${1%%=*} value=${1#*=} ;;
      -*) option=$1 value=${2:-} && [ $# -gt 1 ] && shift ;;
      *) value=$1 && [ "$option" = --python ] || option=$1 ;;
    esac
    shift
    case $option in
      --python)
        IFS=', ' read -ra words <<<"$value"
        [ "$value" = all ] && words=("${SUPPORTED_PYTHONS[@]}")
        [[ $value = */* && -e $value ]] && words=("$value")
        WANTED+=("${words[@]}")
        ;;
      --device) DEVICE=$value ;;
      --torch) TORCH=$value ;;
      --output) OUTPUT=$value ;;
      *) fail "Unknown argument $option. Try --help." ;;
    esac
    [[ -n ${value//[, ]/} && $value != -* ]] || fail "$option needs a value. Try --help."
  done
  [ ${#WANTED[@]} -gt 0 ] || WANTED=("$(command -v python3 || echo 3.13)")
}

choose_device() {
  if [ "$DEVICE" = auto ]; then
    DEVICE=cpu
    command -v npu-smi >/dev/null && DEVICE=npu
    command -v nvidia-smi >/dev/null && DEVICE=cuda
    echo "Building for this machine's device, $DEVICE. --device chooses another."
  fi
  export APEX_CPP_EXT=1 APEX_CUDA_EXT=0 APEX_NPU_EXT=0
  case $DEVICE in
    cpu) ;;
    cuda) APEX_CUDA_EXT=1 ;;
    npu) APEX_NPU_EXT=1 ;;
    *) fail "--device is $DEVICE; choose auto, cpu, cuda or npu." ;;
  esac
  [[ -z $TORCH || $DEVICE = npu ]] ||
    fail "--torch is only for --device=npu: a $DEVICE wheel serves every torch."
}

# Every interpreter is checked before the first build starts.
choose_pythons() {
  local wanted python
  PYTHONS=()
  for wanted in "${WANTED[@]}"; do
    python=$(find_python "$wanted") || exit 2
    [[ $DEVICE != npu || $(python_version "$python") != 3.8.* ]] ||
      fail "torch_npu 2.7.1 and later have no build for Python 3.8. Choose from ${SUPPORTED_PYTHONS[*]:1}."
    PYTHONS+=("$python")
  done
}

pip_install() { "$BUILDER" -m pip install --quiet --no-compile "$@"; }

# setuptools writes into the folder that it packs, so it gets a copy.
build_sdist() {
  mkdir "$WORK/source"
  cp -r "$ROOT"/{pyproject.toml,setup.py,MANIFEST.in,README.md,LICENSE} \
    "$ROOT"/{apex_adapt*,backends,build_support,configs,csrc_*,dropin} "$WORK/source"
  rm -rf "$WORK"/source/{,dropin/src/}*.egg-info "$WORK/source/dropin/build" # an earlier build's
  pip_install build
  APEX_CUDA_EXT=0 "$BUILDER" -m build --sdist --outdir "$WORK" "$WORK/source" >"$WORK/log" 2>&1 ||
    { cat "$WORK/log" >&2 && return 1; }
  SDIST=$WORK/$(basename "$WORK"/*.tar.gz)
}

build_dropin() {
  "$BUILDER" -m pip wheel --quiet --no-deps --wheel-dir "$WORK" "$WORK/source/dropin"
  DROPIN=$WORK/$(basename "$WORK"/apex-*.whl)
}

torch_npu_version() {
  "$1" -c 'from importlib.metadata import version; print(version("torch_npu"))' 2>/dev/null
}

# Shows the builder the torch_npu of interpreter $1, or downloads one.
provide_torch_npu() {
  local release=${TORCH:-2.13.0} requirements
  if [ -z "$TORCH" ] && torch_npu_version "$1" >/dev/null; then
    "$1" -c 'import sys; print(*sys.path[1:], sep="\n")' \
      >"$("$BUILDER" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  else
    [[ -z $TORCH && $(python_version "$1") = 3.9.* ]] && release=2.7.1
    echo "Downloading torch and torch_npu $release to build against"
    pip_install "torch==${release%.post*}" "torch-npu==$release"
  fi
  mapfile -t requirements < <(grep -m1 '^requires =' "$ROOT/pyproject.toml" | grep -oP '"\K[^",]+(?=")')
  pip_install "${requirements[@]}"
}

build_wheel() {
  local python=$1 folder label='' options=() wheel
  echo "Building the $DEVICE wheel for Python $(python_version "$python") ($python)"
  folder=$(mktemp -d -p "$WORK")
  "$python" -m venv "$folder/venv"
  BUILDER=$folder/venv/bin/python
  if [ -z "${SDIST:-}" ]; then
    build_sdist
    build_dropin
  fi
  mkdir "$folder/source"
  tar -xzf "$SDIST" -C "$folder/source" --strip-components=1

  # A local version, as torch uses, keeps the wheels of different devices apart.
  case $DEVICE in
    cuda) label=+cuda ;;
    npu)
      provide_torch_npu "$python"
      label=+npu.$(torch_npu_version "$BUILDER" | cut -d+ -f1) options=(--no-build-isolation)
      ;;
  esac
  printf '[egg_info]\ntag_build = %s\n' "$label" >"$folder/source/setup.cfg"

  "$BUILDER" -m pip wheel --quiet --no-deps "${options[@]}" --wheel-dir "$folder" "$folder/source"
  wheel=$(basename "$folder"/*.whl)
  cp "$folder/$wheel" "$SDIST" "$DROPIN" "$OUTPUT"
  "$BUILDER" "$ROOT/scripts/describe_wheel.py" "$OUTPUT/$wheel" "$python" >>"$WORK/summary"
  rm -rf "$folder"
}

parse_arguments "$@"
choose_device
choose_pythons
mkdir -p -- "$OUTPUT"
OUTPUT=$(realpath "$OUTPUT")
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1
for python in "${PYTHONS[@]}"; do
  build_wheel "$python"
done
printf '\nBuilt in %s, in %d s:\n\n%s\n  the source\n' "$OUTPUT" "$SECONDS" "$(basename "$SDIST")"
printf '\n%s\n  optional: makes "import apex" work. Add it to the command below.\n' "$(basename "$DROPIN")"
cat "$WORK/summary"
