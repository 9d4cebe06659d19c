# Every target installs what it needs: Debian packages, a virtual environment in .venv, HTCondor's daemons.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint config/constraints.txt
# Where PYTHONDONTWRITEBYTECODE is set, as in many containers, every process would compile the source anew.
COMPILE := $(BIN)/python -m compileall -q
# pytest keeps the test modules that it has rewritten only if it may write bytecode.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --dist worksteal -p no:anyio
PACKAGES := python3-venv ca-certificates redis-server bubblewrap mmdebstrap
TEST_PACKAGES := git curl myproxy myproxy-server voms-clients openssl chromium chromium-driver systemd

.PHONY: run up quick test test-long lint chaos stock stock-recordings root conformance bench bench-large bench-law pictures install install-dev clean

run: install
	$(BIN)/taskworker run config/examples/dimuon/task.toml --out results/dimuon
	@$(BIN)/python config/examples/dimuon/show.py results/dimuon
	@$(BIN)/taskworker outputs --verify $$($(BIN)/taskworker list _crab_dimuon --limit 1 2>/dev/null | awk 'NR == 2 {print $$1}')

up: install
	$(BIN)/taskworker up

# Four processes keep two cores busy. More are slower: each has a pool and workers that poll while they wait.
test: install-dev
	$(PYTEST) --numprocesses 4 -m 'not long' $(TESTS)

# The tests that put a pool under load, or that repeat on a pool what another test shows.
test-long: install-dev
	$(PYTEST) --numprocesses 2 -m long

# Without the tests that need a pool or Rucio, and those that are marked as slow.
quick: lint
	$(PYTEST) --numprocesses 3 -m 'not slow' tests/unit

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install-dev
	$(if $(CHAOS),,$(BIN)/python -m tests.chaos --old-faults)
	$(BIN)/python -m tests.chaos $(CHAOS)
	$(if $(CHAOS),,$(BIN)/python -m tests.histories --old-faults)
	$(if $(CHAOS),,$(BIN)/python -m tests.histories)

# Stories on Debian's own HTCondor, with its stock security and limits. Each file has a pool of its own.
# Three at a time suit two cores: the stories check that DAGMan is back within seconds.
#   SUITE=trixie     Debian 13's HTCondor, in place of that of Debian testing
#   INSTALLED=DIR    an installation of tests/stock/start-htcondor, in place of the one in the cache
#   STORIES='kill or hold'    the stories with these words in their names, or in those of their files
stock: root install-dev
	tests/stock/start-htcondor install
	$(PYTEST) --dist loadfile --numprocesses 3 --timeout 900 --verbose -k '$(STORIES)' tests/stock

# Writes tests/data/stock anew for one SUITE. `make test` replays those logs and ads.
stock-recordings: root install-dev
	$(BIN)/python -m tests.stock.record

root:
	@test "$$(id -u)" = 0 || { echo "A stock pool needs root: its daemons and users have separate accounts." >&2; exit 1; }

conformance: install-dev
	@config/install-packages wget apache2-bin globus-proxy-utils
	$(BIN)/python -m tests.conformance $(if $(UPSTREAM),--upstream "$(UPSTREAM)") $(STORIES)

bench: install-dev
	$(PIP) --no-deps wmcore==2.4.5.2 future
	$(BIN)/python -m tests.bench.splitting
	$(BIN)/python -m tests.bench.matching
	$(BIN)/python -m tests.bench.collector
	$(BIN)/python -m tests.bench.service
	$(BIN)/python -m tests.bench.campaign
	$(BIN)/python -m tests.bench.pages
	$(BIN)/python -m tests.bench.memory
	$(BIN)/python -m tests.bench.following
	$(BIN)/python -m tests.bench.sizes
	$(BIN)/python -m tests.bench.running

bench-large: install-dev
	$(BIN)/python -m tests.bench.large $(JOBS)

# The same short jobs with law, on a stock pool. SUITE and INSTALLED are as for `make stock`.
#   LAW='20 --per-slot 1'    fewer jobs, or only one of the two cases
bench-law: root install-dev
	tests/stock/start-htcondor install
	$(BIN)/python -m tests.bench.beside_law $(LAW)

# Remakes the pictures of Flower in docs/.
pictures: install-dev
	$(BIN)/python -m tests.pictures

install: .venv/installed
	@config/install-packages $(PACKAGES)
	@$(COMPILE) worker actions plugins
	@$(BIN)/python -m worker.stack.daemons

install-dev: install .venv/installed-dev $(BIN)/promtool
	@config/install-packages $(TEST_PACKAGES)
	@$(BIN)/python -m tests.support.xrootd
	@$(BIN)/python -m tests.support.rucio

.venv/installed: pyproject.toml config/constraints.txt
	@config/install-packages $(PACKAGES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	@touch $@

$(BIN)/promtool: | .venv/installed
	@config/fetch-promtool $@

clean:
	rm -rf .venv build dist results *.egg-info .*_cache
