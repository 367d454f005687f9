#!/usr/bin/env bash
# Usage: [RUST_NOTICES=...] notices.sh MAJOR DIR
# Writes to DIR the licence notices of all that the build for PostgreSQL MAJOR links into pg_sketch.so.
# RUST_NOTICES is the folder that holds Rust's COPYRIGHT-library.html and licenses/, if not where rustup puts them.
set -euo pipefail
export LC_ALL=C

major=$1
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")/.."
rust_notices=${RUST_NOTICES:-$(rustc --print sysroot)/share/doc/rust}
target=$(rustc -vV | sed -n 's/^host: //p')
features=(--locked --no-default-features --features "pg_sketch/pg$major")

# These ask no more of a binary than that it carry their notices. Read a licence before you add it.
known=" 0BSD Apache-2.0 BSD-2-Clause BSD-3-Clause BSL-1.0 ISC LLVM-exception MIT Unicode-3.0 Unlicense Zlib "

fail() {
  echo "$*" >&2
  exit 1
}

tree() { cargo tree "${features[@]}" --target "$target" --color never --prefix none --format '{p}|{l}' "$@"; }

# A line "NAME VERSION|LICENCE" for each crate, other than our own, that the linker is given.
linked_crates() {
  local ours
  ours=$(tree --workspace --depth 0 | grep .) || return
  tree --package pg_sketch --edges normal,no-proc-macro | sed 's/ (\*)$//' | grep -vxF "$ours" |
    sed -E 's/^([^ ]+) v([^ |]+)[^|]*/\1 \2/' | sort -u
}

# A line "NAME VERSION|FOLDER" for each crate that cargo knows. Two fields are not worth a JSON parser to install.
crate_folders() {
  cargo metadata "${features[@]}" --filter-platform "$target" --format-version 1 |
    grep -oE '\{"name":"[^"]+","version":"[^"]+","id"|"manifest_path":"[^"]+"' | paste - - |
    sed -E 's/^\{"name":"([^"]+)","version":"([^"]+)".*"manifest_path":"(.*)\/Cargo.toml"$/\1 \2|\3/'
}

# The licences that the expressions on standard input name, such as "(MIT OR Apache-2.0) AND Unicode-3.0".
identifiers() { tr -s '()/ ' '\n' | sed -E '/^(AND|OR|WITH|)$/d' | sort -u; }

heading() { printf '\n%s\n%s\n' "================================================================================" "$1"; }

quote() { printf '\n--- %s ---\n\n%s\n' "$1" "$(<"$2")"; }

# Those at the top of a crate, and those beside code that it took from elsewhere.
licence_files() {
  find "$1" -type f ! -name '*.rs' -printf '%P\n' |
    sed -nE '/^(src\/(.*\/)?)?((un)?licen[cs]e|copying|copyright|notice)/Ip' | sort
}

authors() {
  awk '/^authors *= *\[/ { inside = 1 } inside { print; if (/\]/) exit }' "$1/Cargo.toml" |
    sed -nE 's/^[^"]*"(.*)"[^"]*$/\1/p' | sed 's/", *"/\n  /g; s/^/  /'
}

# A licence file can be a bare template, which leaves the holders to be named in the code.
copyright_lines() {
  find "$1" -type f \( -name '*.rs' -o -name '*.c' \) -exec \
    sed -nE 's/^\s*(\/\/|\/?\*)\W*(LICENSE )?((Portions )?Copyright\b.*[0-9]{4}.*|SPDX-FileCopyrightText:.*)/  \3/p' {} + |
    sed -E 's/\s*(\*\/)?\s*$//' | sort -u
}

list() { [ -z "$2" ] || printf '%s:\n%s\n' "$1" "$2"; }

crate_notice() {
  local crate=$1 licence=$2 folder=$3 files file id
  [ -n "$licence" ] || fail "Cannot package crate $crate: it declares no licence."
  for id in $(identifiers <<<"$licence"); do
    [[ $known == *" $id "* ]] ||
      fail "Cannot package crate $crate: its licence $id is unknown. If its terms suit, add it to scripts/notices.sh."
  done
  [ -d "$folder" ] || fail "Cannot package crate $crate: cargo metadata does not say where its files are."

  heading "Crate $crate"
  echo "Licence: $licence"
  list Authors "$(authors "$folder")"
  list "Copyright lines in its source" "$(copyright_lines "$folder")"
  files=$(licence_files "$folder")
  if ! grep -qvE '^(src/|$)' <<<"$files"; then
    printf '\n%s\n' "This crate ships no licence file. The standard text of the licence that it declares follows."
    for id in $(identifiers <<<"$licence"); do
      [ -f "$rust_notices/licenses/$id.txt" ] ||
        fail "Cannot package crate $crate: it ships no licence file, and there is no standard text of $id to give."
      quote "standard text of $id" "$rust_notices/licenses/$id.txt"
    done
  fi
  [ -z "$files" ] || while read -r file; do quote "$file" "$folder/$file"; done <<<"$files"
}

standard_library_notice() {
  local id
  heading "The Rust standard library, of $(rustc --version)"
  echo "RUST-COPYRIGHT.html, beside this file, has its notices and those of the crates that it is built from."
  echo "The licences that it names for the library's own files follow."
  for id in $(sed -nE '/id="out-of-tree/q; s/.*<b>License:<\/b>([^<]*).*/\1/p' "$out/RUST-COPYRIGHT.html" | identifiers); do
    [ -f "$rust_notices/licenses/$id.txt" ] || fail "Cannot package Rust's standard library: no text of $id is at hand."
    quote "standard text of $id" "$rust_notices/licenses/$id.txt"
  done
}

[ -f "$rust_notices/COPYRIGHT-library.html" ] ||
  fail "Cannot package Rust's standard library: $rust_notices has no COPYRIGHT-library.html." \
    "Use a Rust from rustup, or set RUST_NOTICES to the folder that has it."
install -m 644 "$rust_notices/COPYRIGHT-library.html" "$out/RUST-COPYRIGHT.html"
crates=$(linked_crates)
folders=$(crate_folders)

{
  echo "pg_sketch.so is linked with the following software, each part under its own licence."
  while IFS='|' read -r crate licence; do
    crate_notice "$crate" "$licence" "$(awk -F '|' -v crate="$crate" '$1 == crate { print $2; exit }' <<<"$folders")"
  done <<<"$crates"
  standard_library_notice
} >"$out/THIRD-PARTY-NOTICES"
