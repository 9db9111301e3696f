#!/usr/bin/env bash
# A C++ compiler that compiles each translation unit once, into $OBJECT_CACHE. Unlike ccache it
# ignores paths, which pip makes up anew for each build. Every build still preprocesses its own
# sources, so a header that a route leaves out is an error.
set -euo pipefail
[[ " $* " = *" -c "* ]] || exec g++ "$@"

object=${*: -1}
key=$({
  printf '%s\n' "$@" | grep -v /
  g++ "${@:1:$#-2}" -MT "$object" -E -P | sed 's|"/[^"]*"||g' # __FILE__
} | sha256sum | cut -c-32)
if [ ! -f "$OBJECT_CACHE/$key" ]; then
  g++ "$@"
  cp "$object" "$OBJECT_CACHE/$key.$$"
  mv "$OBJECT_CACHE/$key.$$" "$OBJECT_CACHE/$key"
fi
cp "$OBJECT_CACHE/$key" "$object"
