# PG_CONFIG picks the PostgreSQL (15 to 18) to build for, install into and test against.
PG_CONFIG ?= pg_config
# OLD_PG_CONFIG names an older one, from which the tests run pg_upgrade.
export PG_CONFIG OLD_PG_CONFIG

# These expand when a recipe runs, which is after setup has installed PostgreSQL.
MAJOR = $(shell $(PG_CONFIG) --version | sed -E 's/[^0-9]*([0-9]+).*/\1/')
CARGO = PGRX_PG_CONFIG_PATH="$$(command -v $(PG_CONFIG))" cargo
FEATURES = --no-default-features --features pg_sketch/pg$(MAJOR)
BUILT = target/pg$(MAJOR)

VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" pg_sketch.control)
# The commit of each release that sql/migrations starts from.
COMMIT_0.1.0 := f7a90cc
RELEASES := $(patsubst sql/migrations/from_%,%,$(wildcard sql/migrations/from_*))
VENV := target/venv
PYTHON := PYTHONPATH=pg_test $(VENV)/bin/python
SCALE ?= 1
FUZZ_SECONDS ?= 600
DIST ?= dist

.PHONY: build install uninstall package demo psql retail test test-rust test-pg test-clone bench fuzz lint clean
.PHONY: build-old setup-build setup-server setup-test
# Builds for different versions pass through one file in target/release.
.NOTPARALLEL:

build: setup-build
	$(CARGO) build --release --locked -p pg_sketch $(FEATURES)
	@mkdir -p $(BUILT)
	@echo $(MAJOR) > $(BUILT)/postgresql_major
	@cp target/release/libpg_sketch.so $(BUILT)/pg_sketch.so
	@cp pg_sketch.control $(BUILT)/
	@scripts/assemble_sql.sh $(VERSION) $(BUILT)

# Cargo runs as the caller; only the copy into PostgreSQL's directories may need sudo.
install: build
	scripts/install.sh install $(BUILT)

uninstall:
	scripts/install.sh uninstall

package: build
	@scripts/package.sh $(BUILT) $(VERSION) "$(DIST)"

DEMO := $(addprefix -f ,$(sort $(wildcard examples/demo/*.sql)))

demo: build setup-server
	@scripts/throwaway.sh psql -Xq -v ON_ERROR_STOP=1 $(DEMO)

psql: build setup-server
	@scripts/throwaway.sh sh -c 'psql -Xq -v ON_ERROR_STOP=1 $(DEMO) && psql'

retail: build setup-server
	@scripts/throwaway.sh examples/retail/run.sh "$(DATA)"

test: test-rust test-pg

test-rust: setup-build
	cargo test --release --locked -p sketch_core

test-pg: $(if $(OLD_PG_CONFIG),build-old) build $(RELEASES:%=build-release-%) setup-test $(VENV)/ready
	$(PYTHON) -m pytest $(or $(ARGS),-n 2 --dist loadfile)

build-old:
	$(MAKE) --no-print-directory build setup-server PG_CONFIG="$(OLD_PG_CONFIG)"

# The tests of updates write with the real thing. They do not time it, so it is built the quick way.
build-release-%: setup-build
	@[ -d target/releases/$* ] || { mkdir -p target/releases && git archive -o target/releases/$*.tar --prefix $*/ \
	  $(COMMIT_$*) && tar -C target/releases -xf target/releases/$*.tar; }
	@[ -e target/releases/$*/$(BUILT)/pg_sketch--$*.sql ] || CARGO_PROFILE_RELEASE_LTO=off \
	  CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
	  $(MAKE) --no-print-directory -C target/releases/$* build

# Slow, since it builds the last commit from nothing.
test-clone: $(VENV)/ready
	$(PYTHON) -m pytest -m clone pg_test/install/test_install.py

bench: build setup-test $(VENV)/ready
	$(PYTHON) -m bench --scale $(SCALE) $(ONLY)

fuzz: setup-build
	fuzz/run.sh $(FUZZ_SECONDS) $(ONLY)

lint: setup-test $(VENV)/ready
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	$(CARGO) clippy --release --locked --workspace --all-targets $(FEATURES) -- -D warnings
	shellcheck -x .ci/run $$(find scripts examples fuzz/run.sh -name '*.sh')
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

clean:
	rm -rf target dist

setup-build setup-server setup-test: setup-%:
	@scripts/setup.sh $*
setup-server: setup-build
setup-test: setup-server

$(VENV)/ready: pg_test/requirements.txt | setup-test
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@
