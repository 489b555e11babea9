PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-gpu lint bench

demo: $(READY)
	$(BIN)/python examples/digits.py

# Ranks spend much of a test waiting for each other, so two files run at once.
test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-gpu: $(READY)
	$(BIN)/python -m pytest -m "cuda or mps" -rs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/unequal_cores.py
	$(BIN)/python benchmarks/bridge.py
	$(BIN)/python benchmarks/drift.py
	$(BIN)/python benchmarks/retirement.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/clusters.py

# The pin holds for this environment only: the package itself takes torch 2.7 and later.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
