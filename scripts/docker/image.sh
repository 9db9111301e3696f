#!/usr/bin/env bash
# Builds or runs the image of a device. Try --help.
set -euo pipefail
ROOT=$(CDPATH='' cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../.." && pwd)
# shellcheck source=scripts/interpreters.sh
source "$ROOT/scripts/interpreters.sh"
DEV=${APEX_ADAPT_DEV:-/dev} # The tests have a folder of their own.

usage() {
  cat <<'HELP'
usage: bash scripts/docker/image.sh build cpu|cuda|npu [OPTION...]
       bash scripts/docker/image.sh run   cpu|cuda|npu [OPTION...] [-- COMMAND...]

`run` passes in the devices and the driver, and mounts the current folder at /workspace.
The default command is `apex-adapt doctor`.

  --dry-run         Print the command instead of running it.
  --engine=NAME     docker (the default) or podman; for build, also buildah.
  --tag=NAME        The image. Default: apex-adapt:DEVICE.
  --with=OPTION     One more option for the engine, such as --with=--volume=/data:/data.
build:
  --python=VERSION  The Python of the base image.
  --torch=VERSION   torch, and for npu also torch_npu.
  --arg=NAME=VALUE  Any other build argument of the Dockerfile.
run:
  --cards=0,1       The GPUs or NPUs to pass in. Default: all.
HELP
}

fail() {
  echo "$*" >&2
  exit 2
}

add_build_argument() {
  local known
  known=$(sed -n 's/^ARG \([A-Z_]*\).*/\1/p' "$DOCKERFILE" | paste -sd " ")
  [[ $1 = *=* && " $known " = *" ${1%%=*} "* ]] ||
    fail "$1 is not NAME=VALUE with a build argument of the $DEVICE image: $known."
  [[ $1 != PYTHON_VERSION=* ]] || is_supported "${1#*=}" ||
    fail "Python ${1#*=} is not supported. Choose from ${SUPPORTED_PYTHONS[*]}."
  OPTIONS+=(--build-arg "$1")
}

pass_in_gpus() {
  local card
  if [ "$ENGINE" = podman ]; then
    for card in ${CARDS//,/ }; do OPTIONS+=(--device "nvidia.com/gpu=$card"); done
  elif [ "$CARDS" = all ]; then
    OPTIONS+=(--gpus all)
  else
    OPTIONS+=(--gpus "\"device=$CARDS\"") # docker reads the value as CSV
  fi
}

pass_in_npus() {
  local cards=$CARDS path
  if [ "$cards" = all ]; then
    cards=$(printf '%s\n' "$DEV"/davinci* | sed -n 's|^.*/davinci\([0-9]\+\)$|\1|p')
    if [ -z "$cards" ]; then
      $DRY_RUN || fail "There is no /dev/davinciN. Install the Ascend driver on this host."
      echo "There is no /dev/davinciN here, so this shows card 0." >&2
      cards=0
    fi
  fi
  for path in ${cards//,/ }; do OPTIONS+=(--device "$DEV/davinci$path"); done
  # The driver's own nodes differ between chips, and an engine refuses one that is absent.
  for path in "$DEV"/{davinci_manager,devmm_svm,hisi_hdc,ummu,uburma}; do
    if [ -e "$path" ]; then OPTIONS+=(--device "$path"); fi
  done
  # Unlike --volume, --mount fails on a missing path, and does not create a folder on the host.
  for path in /usr/local/{dcmi,bin/npu-smi,Ascend/driver/{lib64,version.info}} /etc/ascend_install.info; do
    OPTIONS+=(--mount "type=bind,source=$path,target=$path,readonly")
  done
}

[[ " ${*} " =~ ^(\ [a-z]+){0,2}\ (-h|--help)\  ]] && usage && exit
ACTION=${1:-} DEVICE=${2:-}
[[ $ACTION =~ ^(build|run)$ && $DEVICE =~ ^(cpu|cuda|npu)$ ]] ||
  fail "Start with build or run, and then cpu, cuda or npu. Try --help."
shift 2

DOCKERFILE=$ROOT/scripts/docker/$DEVICE.Dockerfile
DRY_RUN=false ENGINE=docker TAG=apex-adapt:$DEVICE CARDS=all OPTIONS=()
while [ $# -gt 0 ]; do
  option=$1 value=${1#*=}
  shift
  case "$ACTION $option" in
    "$ACTION --dry-run") DRY_RUN=true ;;
    "$ACTION --engine="docker | "$ACTION --engine="podman | "build --engine=buildah") ENGINE=$value ;;
    "$ACTION --tag="?*) TAG=$value ;;
    "$ACTION --with="?*) OPTIONS+=("$value") ;;
    "build --python="?*) add_build_argument "PYTHON_VERSION=$value" ;;
    "build --torch="?*) add_build_argument "TORCH_VERSION=$value" ;;
    "build --arg="?*) add_build_argument "$value" ;;
    "run --cards="?*)
      [[ $DEVICE != cpu && $value =~ ^(all|[0-9]+(,[0-9]+)*)$ ]] ||
        fail "--cards is for cuda and npu, and takes all or numbers such as 0,1."
      CARDS=$value
      ;;
    "run --") break ;;
    *) fail "$ACTION does not take $option. Try --help." ;;
  esac
done

if [ "$ACTION" = build ]; then
  COMMAND=("$ENGINE" build --file "$DOCKERFILE" --tag "$TAG" "${OPTIONS[@]}" "$ROOT")
else
  case $DEVICE in
    cuda) pass_in_gpus ;;
    npu) pass_in_npus ;;
  esac
  [[ -t 0 && -t 1 ]] && OPTIONS+=(--tty)
  # Data loaders and collectives need more shared memory than a container's 64 MB.
  COMMAND=("$ENGINE" run --rm --interactive --shm-size 8g --volume "$PWD:/workspace")
  COMMAND+=("${OPTIONS[@]}" "$TAG" "$@")
fi

if $DRY_RUN; then
  printf '%q ' "${COMMAND[@]}" | sed 's/\\,/,/g; s/ $/\n/'
else
  command -v "$ENGINE" >/dev/null || fail "$ENGINE is not installed. --engine chooses another."
  exec "${COMMAND[@]}"
fi
