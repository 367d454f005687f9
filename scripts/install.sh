#!/usr/bin/env bash
# Usage: [PG_CONFIG=...] [DESTDIR=...] install.sh [install [FROM] | uninstall]
# Copies the built extension, which is in FROM or beside this script, into a PostgreSQL, or removes it from there.
set -euo pipefail

here=$(dirname "$0")
from=${2:-$here}
pg_config=${PG_CONFIG:-pg_config}

fail() {
  echo "$*" >&2
  exit 1
}

command -v "$pg_config" >/dev/null || fail "$pg_config is not a program. Set PG_CONFIG=/path/to/pg_config."
libraries=${DESTDIR:-}$("$pg_config" --pkglibdir)
extensions=${DESTDIR:-}$("$pg_config" --sharedir)/extension

case ${1:-install} in
  install)
    built_for=$(<"$from/postgresql_major")
    version=$("$pg_config" --version)
    [[ $version == "PostgreSQL $built_for"[!0-9]* ]] ||
      fail "This build is for PostgreSQL $built_for, and $pg_config is $version. Set PG_CONFIG=/path/to/pg_config."
    "$here/privileged.sh" "$libraries" install -D -m 755 -t "$libraries" "$from/pg_sketch.so"
    # The scripts of another release do not fit this library.
    "$here/privileged.sh" "$extensions" rm -f "$extensions"/pg_sketch--*.sql
    "$here/privileged.sh" "$extensions" install -D -m 644 -t "$extensions" "$from"/pg_sketch{.control,--*.sql}
    ;;
  uninstall)
    "$here/privileged.sh" "$libraries" rm -f "$libraries/pg_sketch.so"
    "$here/privileged.sh" "$extensions" rm -f "$extensions"/pg_sketch{.control,--*.sql}
    ;;
  *) fail "Unknown action \"$1\". Give install or uninstall." ;;
esac
