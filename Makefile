PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH := .venv/bench
BENCHMARKS ?= cores steps lora overhead links local_steps scaling sharding bridge drift record subsets soak clusters plain_loading
# These need only the `test` extra, and nothing that is Linux's alone.
QUICK := balance control comm/bridge comm/test_channel.py comm/test_loopback.py data/test_indexed.py monitor/test_table.py \
	parallel/test_batchnorm.py parallel/test_gradients.py parallel/test_metrics.py test_stored.py

.PHONY: demo test test-all test-external test-quick test-gpu lint bench bench-gpu

demo: $(READY)
	$(BIN)/python examples/digits.py

# Ranks spend much of a test waiting for each other, so two files run at once.
test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not external"

test-all: test test-external

test-external: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m external

# The test that is left out starts dozens of loader workers, which take seconds each where they are spawned, as on macOS.
test-quick: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(addprefix tests/,$(QUICK)) -k "not every_global_batch_is"

test-gpu: $(READY)
	$(BIN)/python -m pytest -m "cuda or mps" -rs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Every benchmark runs, even after one has missed a target.
bench: $(BENCH)/.ready
	@status=0; for name in $(BENCHMARKS); do $(BENCH)/bin/python benchmarks/$$name.py || status=1; done; exit $$status

bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

# The benchmarks have their own environment, since torchmetrics imports transformers wherever that is installed.
$(READY): EXTRA := dev
$(BENCH)/.ready: EXTRA := dev,bench

# The pin holds for these environments only: the package itself takes torch 2.8 and later.
# Rich is kept off the import path, since Lightning would then draw every test's progress bar with it.
$(READY) $(BENCH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRA)]"
	$(@D)/bin/python -m pip install --quiet --upgrade --target $(@D)/rich rich
	touch $@
