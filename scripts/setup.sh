#!/usr/bin/env bash
# Usage: setup.sh build|server|test   Installs what that step lacks, or says what to install.
set -euo pipefail

pg_config=${PG_CONFIG:-pg_config}
missing=()

fail() {
  echo "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

apt_get() {
  "$(dirname "$0")/privileged.sh" /var/lib/dpkg env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
}

has_pg_file() { [ -e "$("$pg_config" "$1" 2>/dev/null)/$2" ]; }

has_libclang() {
  [ -n "${LIBCLANG_PATH:-}" ] ||
    compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null ||
    compgen -G '/usr/lib*/libclang.so*' >/dev/null
}

# The installed server's version, or the one that the distribution offers.
major_version() {
  if has_pg_file --bindir postgres || has_pg_file --includedir-server postgres.h; then
    "$pg_config" --version | sed -E 's/[^0-9]*([0-9]+).*/\1/'
  elif has apt-get; then
    apt_get update >&2
    apt-cache depends postgresql | sed -nE 's/.*Depends: postgresql-([0-9]+)$/\1/p'
  else
    fail "Install PostgreSQL 15 to 18 with its server headers, a C compiler and libclang, and put pg_config on the PATH."
  fi
}

# Newer headers make apt upgrade the installed server too, which restarts it. Only a CI machine can spare that.
keep_server_version() {
  local headers=postgresql-server-dev-$major version place
  [ -z "${CI:-}" ] && has_pg_file --bindir postgres || return 0
  version=$(dpkg-query -W -f '${Version}' "postgresql-$major" 2>/dev/null) && [ -n "$version" ] || return 0
  for place in "${!missing[@]}"; do
    [ "${missing[place]}" = "$headers" ] || continue
    [[ $(apt-cache madison "$headers") == *" $version |"* ]] ||
      fail "apt has no headers for your PostgreSQL $version, and newer ones would upgrade and restart it." \
        "When that suits you, run: apt-get install $headers"
    missing[place]=$headers=$version
  done
}

has cargo || fail "Rust is missing. Install it with rustup: https://rustup.rs"
[ "$pg_config" = pg_config ] || has "$pg_config" || fail "PG_CONFIG=$pg_config is not a program."
major=$(major_version)
case $major in
  15 | 16 | 17 | 18) ;;
  *) fail "pg_sketch needs PostgreSQL 15 to 18, and this machine has ${major:-none}." \
    "Install one from https://www.postgresql.org/download/ and pass PG_CONFIG=/path/to/its/pg_config." ;;
esac

case $1 in
  build)
    has cc || missing+=(build-essential)
    has_libclang || missing+=(libclang-dev)
    has_pg_file --includedir-server postgres.h || missing+=("postgresql-server-dev-$major")
    ;;
  server)
    has_pg_file --bindir initdb || missing+=("postgresql-$major")
    ;;
  test)
    has shellcheck || missing+=(shellcheck)
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    has javac || missing+=(default-jdk-headless)
    [ -e "${JDBC_DRIVER:-/usr/share/java/postgresql.jar}" ] || missing+=(libpostgresql-jdbc-java)
    # Only the distribution's own server can load its packaged extensions.
    if [ "$("$pg_config" --bindir)" = "/usr/lib/postgresql/$major/bin" ]; then
      has_pg_file --pkglibdir hll.so || missing+=("postgresql-$major-hll")
      has_pg_file --pkglibdir pg_cron.so || missing+=("postgresql-$major-cron")
    fi
    ;;
esac

[ ${#missing[@]} -gt 0 ] || exit 0
has apt-get || fail "Install your system's equivalent of these Debian packages: ${missing[*]}"
echo "Installing ${missing[*]}"
apt_get update
keep_server_version
apt_get install -y --no-install-recommends --no-upgrade "${missing[@]}"
