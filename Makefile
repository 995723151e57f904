# Each target first installs what it needs. PYTHON selects the interpreter: make test PYTHON=python3.15
PYTHON ?= python3
VENV ?= .venv
DATA ?= data
WORKERS ?= auto

BIN = $(VENV)/bin
ADAPTERS = $(VENV)/adapters
PEERS = $(VENV)/peers
PYTHON_VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# uv links packages from its cache, so the environments share one copy of torch.
UV = $(BIN)/uv --quiet
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/pytest -q --numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile

.PHONY: demo test test-core test-adapters lint peers results

demo: $(VENV)/.demo
	$(BIN)/python eval/main.py demo

test: test-core test-adapters

# TESTS="tests/io tests/cli" runs only those.
test-core: $(VENV)/.dev
	$(call PYTEST,$(VENV)) -m "not adapter" $(TESTS)

test-adapters: $(ADAPTERS)/.installed
	$(call PYTEST,$(ADAPTERS)) -m adapter $$(grep -rl --include='test_*.py' 'mark\.adapter' tests)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(PEERS)/.installed

# PARTS="whole short" makes only those.
results: peers
	$(PEERS)/bin/python eval/main.py results --data "$(DATA)" $(PARTS)

# An environment of another Python version is replaced.
$(VENV)/.python-$(PYTHON_VERSION):
	@$(PYTHON) -c 'import sys; sys.exit("icf needs Python 3.14 or later: set PYTHON" if sys.version_info < (3, 14) else 0)'
	test -d $(VENV)/lib/python$(PYTHON_VERSION) || $(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
	$(BIN)/python -m pip install --quiet uv
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.python-$(PYTHON_VERSION) pyproject.toml
	$(UV) pip install --python $(VENV) --editable ".[$*]"
	touch $@

# fev and sktime require older releases of pandas, NumPy and the hub client than the core is tested with.
$(ADAPTERS)/.installed: $(VENV)/.python-$(PYTHON_VERSION) pyproject.toml
	$(UV) venv --clear --python $(BIN)/python $(ADAPTERS)
	$(UV) pip install --python $(ADAPTERS) --editable ".[dev,fev,sktime]"
	touch $@

# statsforecast and dysts declare pandas < 3, but eval/ passes them only arrays.
$(PEERS)/.installed: $(VENV)/.python-$(PYTHON_VERSION) pyproject.toml
	$(UV) venv --clear --python $(BIN)/python $(PEERS)
	echo "pandas>=3.0" | $(UV) pip install --python $(PEERS) --overrides - --group peers --editable ".[demo,fev]"
	touch $@
