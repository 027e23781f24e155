PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test pairings lint docs benchmarks

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

# One thread for each test process, since there is a process for each core.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

pairings: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 tests/test_pairings.py --every-pairing

docs: $(INSTALLED)
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/site

# make benchmarks DATA=folder [ONLY="sweep ising"]
benchmarks: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python benchmarks/run_all.py --data $(DATA) $(ONLY)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ebmppl needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[numpyro,pyro,examples,docs,dev]"
	touch $@
