#!/usr/bin/env bash
# Usage: private_postgres.sh DIR
# Lays out under DIR a PostgreSQL that has the built extension, and prints its bin directory.
# A server finds its libraries and extensions relative to its own executable, so the system's install stays untouched.
set -euo pipefail

root=$1
pg_config=${PG_CONFIG:-pg_config}
built=$(dirname "$0")/../target/pg$("$pg_config" --version | sed -E 's/[^0-9]*([0-9]+).*/\1/')
bin=$("$pg_config" --bindir)
lib=$("$pg_config" --pkglibdir)
share=$("$pg_config" --sharedir)

umask 022
mkdir -p "$root$bin" "$root$lib" "$root$share"
cp -a "$bin/." "$root$bin"
find "$lib" -mindepth 1 -maxdepth 1 ! -name 'pg_sketch*' -exec ln -st "$root$lib" {} +
cp -rs "$share/." "$root$share"
rm -f "$root$share"/extension/pg_sketch*
install -m 755 "$built/pg_sketch.so" "$root$lib"
install -m 644 "$built"/pg_sketch.control "$built"/pg_sketch--*.sql "$root$share/extension"
chmod 755 "$root"
echo "$root$bin"
