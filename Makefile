PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
# Most of the dependencies' modules are never imported, so compiling them all would be wasted.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# Two workers share the cores, so their idle threads must not spin. Reordering would leave the
# files with few but long tests for last.
PYTEST = OMP_WAIT_POLICY=passive $(1)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast coverage test-oldest constraints bench evidence docs gpu

demo: .venv/installed
	$(BIN)/peerage train $(ARGS)

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/codespell
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(call PYTEST,$(BIN)) $(ARGS)

test-fast: .venv/installed-dev
	$(call PYTEST,$(BIN)) -m "not slow and not network" $(ARGS)

coverage: .venv/installed-dev
	$(call PYTEST,$(BIN)) --cov --cov-report term-missing --cov-report html $(ARGS)

# The minimum versions in pyproject.toml.
test-oldest: .venv-oldest/installed
	$(call PYTEST,.venv-oldest/bin) $(ARGS)

# Pins the latest release of every dependency.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	(echo '# Written by `make constraints`. pyproject.toml gives the supported ranges.'; \
		$(BIN)/pip list --format freeze --exclude-editable --exclude pip) > constraints.txt

# Restricts every library to AVX2, on a machine with AVX-512.
AVX2 = ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+avx
bench: .venv/installed-dev
	$(BIN)/peerage bench --device cpu --suite peer --seconds 2 --out benchmarks/results.csv
	$(BIN)/peerage bench --device cpu --suite family --seconds 2 --out benchmarks/results.csv
	for script in survey variations commands data command_scaling serving sharding graft gpu_counts; do $(BIN)/python benchmarks/$$script.py || exit; done
	$(AVX2) $(BIN)/python benchmarks/variations.py "bf16 tables"
	$(MAKE) docs

# docs/evidence.md says where gcide-tail.txt comes from, and docs/facts.md where the news text does.
evidence: .venv/installed-dev
	$(BIN)/python benchmarks/comparison.py
	$(BIN)/python benchmarks/facts.py --held-out lee_background.cor
	$(MAKE) docs

docs: .venv/installed-dev
	$(BIN)/python benchmarks/draw.py
	$(BIN)/python scripts/generate_api_reference.py

# Uses the GPU machine's own Python.
gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

# PYENV_VERSION overrides .python-version.
.venv-oldest/installed: pyproject.toml
	PYENV_VERSION=3.12 $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile 'torch==2.11.*' --editable '.[dev]'
	touch $@
