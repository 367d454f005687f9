#!/usr/bin/env bash
# Usage: assemble_sql.sh VERSION DIR   Writes the install script, and an update script from each earlier release, to DIR.
set -euo pipefail

version=$1
out=$(realpath "$2")
cd "$(dirname "$0")/../sql"
export LC_ALL=C

# A file calls only what comes before it.
code=({types,filter,rollup,checks,privacy,damage,dump}/*.sql)
schema=(schema/*.sql)
mapfile -t migrations < <(printf '%s\n' migrations/from_*/*.sql | sort -V)

assemble() {
  local name=$1 file
  shift
  for file in script/begin.sql "$@" script/end.sql; do
    printf -- '-- sql/%s\n%s\n\n' "$file" "$(<"$file")"
  done | sed "s/@version@/$version/g" >"$out/pg_sketch--$name.sql"
}

rm -f "$out"/pg_sketch--*.sql
assemble "$version" "${schema[0]}" script/tools.sql "${schema[@]:1}" "${code[@]}"
for first in "${!migrations[@]}"; do
  name=$(dirname "${migrations[first]#*from_}")--$version
  # An update runs the migrations from its release's first one on.
  [ -e "$out/pg_sketch--$name.sql" ] ||
    assemble "$name" script/{tools,update_begin}.sql "${migrations[@]:first}" "${code[@]}" script/update_end.sql
done
