#!/usr/bin/env bash
# Usage: run.sh FILE
# Loads the Online Retail data (CSV, gzipped or not) into the database that psql reaches, and runs the numbered steps.
set -euo pipefail

here=$(dirname "$0")
if [ ! -f "${1:-}" ]; then
  echo "Give the path of the Online Retail CSV file, as in: make retail DATA=online_retail.csv.gz" >&2
  exit 2
fi

steps=()
for step in "$here"/[0-9]*.sql; do steps+=(-f "$step"); done

# Rows with nothing in them are left out. The header shows which separator the file uses.
rows() { gzip -cdf -- "$1" | grep -av '^[[:space:],;"]*$'; }
case $(rows "$1" | head -n 1) in
  *';'*) separator=';' ;;
  *$'\t'*) separator=$'\t' ;;
  *) separator=, ;;
esac

rows "$1" | psql -Xq -v ON_ERROR_STOP=1 -P footer=off \
  -c 'CREATE TEMP TABLE file_cells (number serial, a text, b text, c text, d text, e text, f text, g text, h text)' \
  -c "\copy file_cells (a, b, c, d, e, f, g, h) FROM pstdin (FORMAT csv, DELIMITER '$separator')" \
  -f "$here/table.sql" -f "$here/load.sql" "${steps[@]}"
