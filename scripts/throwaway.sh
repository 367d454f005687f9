#!/usr/bin/env bash
# Usage: throwaway.sh COMMAND...
# Runs COMMAND against a private PostgreSQL with pg_sketch in it, then removes the server and its data.
set -euo pipefail

work=$(mktemp -d -t pg_sketch.XXXXXX)
data=$work/data
# The caller's connection settings must not steer anything here to another server.
unset PGHOSTADDR PGSERVICE PGOPTIONS PGDATA PGSSLMODE PGTARGETSESSIONATTRS
export PGHOST=$data PGPORT=5432 PGUSER=postgres PGDATABASE=postgres

# PostgreSQL refuses to run as root.
as_server() {
  if [ "$(id -u)" = 0 ]; then
    (cd / && setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$@")
  else
    "$@"
  fi
}

clean_up() {
  [ ! -e "$data/postmaster.pid" ] || as_server pg_ctl stop -s -D "$data" -m immediate || true
  rm -rf "$work"
}
trap clean_up EXIT

PATH=$("$(dirname "$0")/private_postgres.sh" "$work"):$PATH
mkdir -m 700 "$data"
[ "$(id -u)" != 0 ] || chown nobody "$data"
as_server initdb -D "$data" -U postgres -A trust -E UTF8 --locale C.UTF-8 --no-sync >/dev/null
as_server pg_ctl start -s -w -D "$data" -l "$data/server.log" \
  -o "-c listen_addresses= -k '$data' -c fsync=off -c shared_buffers=256MB -c jit=off -c timezone=UTC"
psql -Xq -c 'CREATE EXTENSION pg_sketch'
"$@"
