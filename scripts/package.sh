#!/usr/bin/env bash
# Usage: package.sh BUILT VERSION DIST   Packs the extension in BUILT as a tarball and a .deb, in DIST.
set -euo pipefail

built=$1
version=$2
dist=$3
scripts=$(dirname "$0")
major=$(<"$built/postgresql_major")
work=$(mktemp -d -t pg_sketch.XXXXXX)
trap 'rm -rf "$work"' EXIT
umask 022
notices=$work/notices
"$scripts/notices.sh" "$major" "$notices"
mkdir -p "$dist"

make_tarball() {
  local name
  name=pg_sketch-$version-pg$major-linux-$(uname -m)
  install -D -m 755 -t "$work/$name" "$built/pg_sketch.so" "$scripts"/{install,privileged}.sh
  install -m 644 -t "$work/$name" "$built"/{pg_sketch.control,pg_sketch--*.sql,postgresql_major} "$scripts/../LICENSE"
  install -m 644 -t "$work/$name" "$notices"/*
  tar -C "$work" --owner=0 --group=0 --numeric-owner --sort=name -czf "$dist/$name.tar.gz" "$name"
  echo "$dist/$name.tar.gz"
}

dependencies() {
  local glibc
  glibc=$(objdump -p "$built/pg_sketch.so" | sed -nE 's/.* GLIBC_([0-9.]+)$/\1/p' | sort -V | tail -n 1)
  printf 'libc6 (>= %s), libgcc-s1' "$glibc"
  # A server in any other place is not one that dpkg knows of.
  [ "$("${PG_CONFIG:-pg_config}" --bindir)" != "/usr/lib/postgresql/$major/bin" ] || printf ', postgresql-%s' "$major"
}

make_deb() {
  local name=postgresql-$major-pg-sketch root=$work/deb architecture size
  architecture=$(dpkg --print-architecture)
  DESTDIR=$root "$scripts/install.sh" install "$built"
  install -D -m 644 -t "$root/usr/share/doc/$name" "$notices/RUST-COPYRIGHT.html"
  # Slim systems leave out all of a package's documents but this one.
  cat "$scripts/../LICENSE" <(echo) "$notices/THIRD-PARTY-NOTICES" >"$root/usr/share/doc/$name/copyright"
  size=$(du -sk "$root" | cut -f 1)
  mkdir "$root/DEBIAN"
  cat >"$root/DEBIAN/control" <<CONTROL
Package: $name
Version: $version
Architecture: $architecture
Maintainer: The pg_sketch authors
Installed-Size: $size
Depends: $(dependencies)
Section: database
Priority: optional
Description: HyperLogLog, Bloom filter and top-k sketches for PostgreSQL $major
 Column types that merge, an index for exact look-ups, and rollups.
CONTROL
  dpkg-deb --root-owner-group -Zgzip --build "$root" "$dist/${name}_${version}_$architecture.deb" >/dev/null
  echo "$dist/${name}_${version}_$architecture.deb"
}

make_tarball
if command -v dpkg-deb >/dev/null; then make_deb; else echo "dpkg-deb is missing, so there is no .deb." >&2; fi
