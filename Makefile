# Each target sets up what it needs in .venv. Only Python 3.11 or later and make are required.
PYTHON ?= python3
VENV ?= .venv
# Tests on real workers spend much of their time waiting.
JOBS ?= 3
RUN = $(VENV)/bin/python
QUICK = $(addprefix unit/test_,builder checks codec docs packing) \
	$(addprefix behaviour/test_,admin_actions all_settled attempts branch_control celery_tasks children chunks command \
	compensation controls dispatch for_each paged_sources retrying_failed_items row_sources state updates waits)

.PHONY: demo demo-admin test test-quick test-install lint differential chaos bench

demo: $(VENV)/.demo
	@$(RUN) -m testproject.demo $(if $(FOLDER),"$(FOLDER)")

demo-admin: $(VENV)/.demo
	@$(RUN) -m testproject.demo_admin $(ARGS)

test: export SKIPS_FILE = $(VENV)/.skips
test: $(VENV)/.test
	@: > $(SKIPS_FILE)
	TEST_DATABASE=sqlite $(RUN) -m pytest -q -n $(JOBS) $(ARGS)
	TEST_DATABASE=postgres $(RUN) -m pytest -q -n $(JOBS) $(ARGS)
	TEST_DATABASE=mariadb $(RUN) -m pytest -q -n $(JOBS) $(ARGS)
	@awk '{ print; skipped += $$1 } END { print "Tests skipped in all:", skipped + 0 }' $(SKIPS_FILE)

# The main features on SQLite, with no server and no worker.
test-quick: $(VENV)/.test
	TEST_DATABASE=sqlite $(RUN) -m pytest -q -n $(JOBS) $(QUICK:%=tests/%.py) $(ARGS)

# Builds a wheel and follows the tutorial in new environments, so it needs Redis and a package index.
test-install: $(VENV)/.test
	$(RUN) -m pytest -q tests/install $(ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# More of the random workflows and canvases than `make test` runs, on other samples of the settings.
differential: export DIFFERENTIAL_SEED ?= 1
differential: export DIFFERENTIAL_ROUNDS ?= 3
differential: export DIFFERENTIAL_SCALE ?= 4
differential: $(VENV)/.test
	TEST_DATABASE=sqlite $(RUN) -m pytest -q -n $(JOBS) tests/differential $(ARGS)
	TEST_DATABASE=postgres $(RUN) -m pytest -q -n $(JOBS) tests/differential $(ARGS)
	TEST_DATABASE=mariadb $(RUN) -m pytest -q -n $(JOBS) tests/differential $(ARGS)

chaos: $(VENV)/.test
	$(RUN) -m tests.chaos $(ARGS)

bench: $(VENV)/.bench
	$(RUN) -m benchmarks $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@touch $@

$(VENV)/.test: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[test,beat,browser,lint]"
	$(RUN) -m pip install --quiet --editable ".[mariadb]" || echo "mysqlclient did not build: the MariaDB tests will use PyMySQL."
	@touch $@
