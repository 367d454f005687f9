#!/usr/bin/env bash
# Usage: private_postgres.sh DIR [--bare]
# Lays out under DIR a PostgreSQL that has the built extension, or with --bare has none, and prints its bin directory.
# A server finds its libraries and extensions relative to its own executable, so the system's install stays untouched.
set -euo pipefail

root=$1
scripts=$(dirname "$0")
pg_config=${PG_CONFIG:-pg_config}
built=$scripts/../target/pg$("$pg_config" --version | sed -E 's/[^0-9]*([0-9]+).*/\1/')
bin=$("$pg_config" --bindir)
lib=$("$pg_config" --pkglibdir)
share=$("$pg_config" --sharedir)
include=$("$pg_config" --includedir)

umask 022
mkdir -p "$root$bin" "$root$lib" "$root$share/extension" "$(dirname "$root$include")"
cp -a "$bin/." "$root$bin"
find "$lib" -mindepth 1 -maxdepth 1 ! -name 'pg_sketch*' -exec ln -st "$root$lib" {} +
find "$share" -mindepth 1 -maxdepth 1 ! -name extension -exec ln -st "$root$share" {} +
find "$share/extension" -mindepth 1 -maxdepth 1 ! -name 'pg_sketch*' -exec ln -st "$root$share/extension" {} +
ln -s "$include" "$root$include"

# conda's builds keep to the paths that were written into them on install, with room to spare. Write new ones there.
is_private() { [ "$("$root$bin/pg_config" --sharedir)" -ef "$root$share" ]; }
is_private || ROOT=$root PREFIX=$(dirname "$bin") perl -0777 -pi -e '
  my $room = length $ENV{ROOT};
  s{(?<=\0)(\Q$ENV{PREFIX}\E/[\w/]+)\0{$room}(?=\0)}{$ENV{ROOT}$1}g' "$root$bin"/{postgres,pg_config}
if ! is_private; then
  echo "The PostgreSQL in $bin does not run from a copy in $root." >&2
  exit 1
fi

[ "${2:-}" = --bare ] || DESTDIR=$root "$scripts/install.sh" install "$built"
chmod 755 "$root"
echo "$root$bin"
