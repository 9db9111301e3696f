#!/usr/bin/env bash
# Tests the range of Python and torch versions, on installed wheels. Try --help.
# shellcheck disable=SC2329  # environment_from_* are called by name
set -uo pipefail
ROOT=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/interpreters.sh
source "$ROOT/scripts/interpreters.sh"

# By default, those of every part that reaches into torch.
read -ra TESTS <<<"${APEX_ADAPT_TESTS:-amp combine compat conformance dispatch gradients layers \
  optimizers parallel profiler sparsity storage test_torch_names.py}"
RANGE=("${SUPPORTED_PYTHONS[@]}")
RANGE[0]+=:2.4 RANGE[-1]+=:newest

usage() {
  cat <<HELP
usage: bash scripts/test_versions.sh [--pypi] [PYTHON[:TORCH]...]

For a Python alone, builds the CPU wheel and loads its extensions. For a pair, installs the wheel
beside that torch in a temporary environment, and runs the core tests there. TORCH is a version,
or "newest". Default: ${RANGE[*]}

A pair comes from conda-forge, which has small CPU builds; that needs micromamba, mamba or conda.
--pypi takes torch from pip's index instead, which has a new release sooner but sends several GB.
HELP
}

# The extensions include no torch header, so they load without it.
LOAD_EXTENSIONS='import importlib, pathlib, sys
modules = list(pathlib.Path(sys.argv[1]).rglob("*.so"))
assert modules, "the wheel has no extension"
for module in modules:
    sys.path.insert(0, str(module.parent))
    importlib.import_module(module.name.split(".")[0])'

build() { bash "$ROOT/scripts/build.sh" --device=cpu --python="$1" --output=dist; }

check_build() {
  local python
  python=$(find_python "$1")
  build "$python"
  "$python" -m zipfile --extract dist/apex_adapt-*.whl unpacked
  "$python" -c "$LOAD_EXTENSIONS" unpacked
  echo "Python $(python_version "$python"): the wheel builds and loads" >result
}

environment_from_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "A pair needs micromamba, mamba or conda on the PATH, or else --pypi." >&2
    return 1
  }
  "$conda" create --yes --quiet --prefix "$PWD/env" --override-channels --channel conda-forge \
    "python=$1" "pytorch=${2:-*}=cpu*" numpy pip pytest pyyaml
}

environment_from_pypi() {
  local python
  python=$(find_python "$1")
  "$python" -m venv env
  env/bin/python -m pip install --quiet "torch${2:+==$2}" numpy pytest pyyaml
}

check_pair() {
  local python=$PWD/env/bin/python torch="$2.*"
  [ "$2" != newest ] || torch=''
  "environment_from_$SOURCE" "$1" "$torch"
  build "$python"
  "$python" -m pip install --quiet --no-deps dist/apex_adapt-*.whl
  # Beside the tests there is no source, so they can only import what was installed.
  cp -r "$ROOT"/{tests,examples,benchmarks,docs,pyproject.toml} .
  # Tests that need further packages skip.
  CI='' "$python" -m pytest -q -m "not install" "${TESTS[@]/#/tests/}" | tee log
  "$python" -c 'import platform, torch
print(f"Python {platform.python_version()}, torch {torch.__version__}: ", end="")' >result
  tail -n 1 log >>result
}

SOURCE=conda CASES=()
for argument; do
  if [[ $argument =~ ^(-h|--help)$ ]]; then
    usage && exit
  elif [ "$argument" = --pypi ]; then
    SOURCE=pypi
  elif [[ $argument =~ ^([0-9.]+)(:([0-9.]+|newest))?$ ]] && is_supported "${BASH_REMATCH[1]}"; then
    CASES+=("$argument")
  else
    echo "$argument is not PYTHON or PYTHON:TORCH, with a Python of ${SUPPORTED_PYTHONS[*]}." >&2
    exit 2
  fi
done
[ ${#CASES[@]} -gt 0 ] || CASES=("${RANGE[@]}")

WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
summary='' status=0
for case in "${CASES[@]}"; do
  echo "== $case"
  folder=$(mktemp -d -p "$WORK")
  # Not in a condition, where bash would ignore -e.
  (
    set -e
    cd "$folder"
    if [[ $case = *:* ]]; then check_pair "${case%:*}" "${case#*:}"; else check_build "$case"; fi
  )
  # shellcheck disable=SC2181
  if [ $? = 0 ]; then
    summary+="passed  $(cat "$folder/result")"$'\n'
  else
    summary+="FAILED  $case"$'\n' status=1
  fi
  rm -rf "$folder"
done
printf '\n%s' "$summary"
exit $status
