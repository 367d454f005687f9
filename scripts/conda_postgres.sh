#!/usr/bin/env bash
# Usage: conda_postgres.sh MAJOR [DIR]
# Installs that PostgreSQL from conda-forge into DIR (/opt/pgMAJOR) unless it is there, and prints its pg_config.
set -euo pipefail

major=${1:?usage: conda_postgres.sh MAJOR [DIR]}
prefix=${2:-/opt/pg$major}

if [ ! -x "$prefix/bin/pg_config" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is missing. Install it, or install PostgreSQL $major in $prefix another way." >&2
    exit 1
  fi
  # Tests run the server as another user.
  umask 022
  micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "postgresql=$major" >&2
fi

# These builds include a header that glibc has since folded into locale.h.
header=$("$prefix/bin/pg_config" --includedir-server)/xlocale.h
[ -e "$header" ] || echo '#include <locale.h>' >"$header"
echo "$prefix/bin/pg_config"
