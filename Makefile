# PG_CONFIG picks the PostgreSQL (15 to 18) to build for, install into and test against.
PG_CONFIG ?= pg_config
export PG_CONFIG

# These expand when a recipe runs, which is after setup has installed PostgreSQL.
PG = pg$(shell $(PG_CONFIG) --version | sed -E 's/[^0-9]*([0-9]+).*/\1/')
CARGO = PGRX_PG_CONFIG_PATH="$$(command -v $(PG_CONFIG))" cargo
FEATURES = --no-default-features --features pg_sketch/$(PG)
LIBRARY_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --pkglibdir)
EXTENSION_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --sharedir)/extension
BUILT = target/$(PG)

VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" pg_sketch.control)
SCRIPT := pg_sketch--$(VERSION).sql
VENV := target/venv
PYTHON := PYTHONPATH=pg_test $(VENV)/bin/python
SCALE ?= 1

.PHONY: build install uninstall demo psql retail test test-rust test-pg bench lint clean
.PHONY: setup-build setup-server setup-test

build: setup-build
	$(CARGO) build --release --locked -p pg_sketch $(FEATURES)
	@mkdir -p $(BUILT)
	@cp target/release/libpg_sketch.so $(BUILT)/pg_sketch.so
	@cp pg_sketch.control $(BUILT)/
	@cat $(sort $(wildcard sql/*.sql)) > $(BUILT)/$(SCRIPT)

# Cargo runs as the caller; only the copy into PostgreSQL's directories may need sudo.
install: build
	scripts/privileged.sh "$(LIBRARY_DIR)" install -D -m 755 -t "$(LIBRARY_DIR)" $(BUILT)/pg_sketch.so
	scripts/privileged.sh "$(EXTENSION_DIR)" install -D -m 644 -t "$(EXTENSION_DIR)" $(BUILT)/pg_sketch.control $(BUILT)/$(SCRIPT)

uninstall:
	scripts/privileged.sh "$(LIBRARY_DIR)" rm -f "$(LIBRARY_DIR)/pg_sketch.so"
	scripts/privileged.sh "$(EXTENSION_DIR)" rm -f "$(EXTENSION_DIR)/pg_sketch.control" "$(EXTENSION_DIR)"/pg_sketch--*.sql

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

test-pg: build setup-test $(VENV)/ready
	$(PYTHON) -m pytest $(or $(ARGS),-n 2 --dist loadfile)

bench: build setup-test $(VENV)/ready
	$(PYTHON) -m bench --scale $(SCALE) $(ONLY)

lint: setup-test $(VENV)/ready
	cargo fmt --all --check
	$(CARGO) clippy --release --locked --workspace --all-targets $(FEATURES) -- -D warnings
	shellcheck -x .ci/run $$(find scripts examples -name '*.sh')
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
