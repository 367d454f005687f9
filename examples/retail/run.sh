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
gzip -cdf -- "$1" | psql -Xq -v ON_ERROR_STOP=1 -P footer=off -f "$here/table.sql" -f "$here/load.sql" "${steps[@]}"
