#!/usr/bin/env bash
# Usage: privileged.sh PATH COMMAND...   Runs COMMAND, under sudo if the caller cannot write to PATH.
set -euo pipefail

path=$1
shift
while [ ! -e "$path" ]; do path=$(dirname "$path"); done
if [ -w "$path" ]; then exec "$@"; fi
if command -v sudo >/dev/null; then exec sudo "$@"; fi
echo "cannot write to $path. Run this as root: $*" >&2
exit 1
