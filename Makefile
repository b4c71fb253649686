PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs reference reference-reports

demo: .venv/installed
	$(BIN)/bench run --methods fedsr,fedsr+ga

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# These need a C++ compiler, pdflatex, Chromium and CLIP's weights, and root and the Debian packages that tests/with_slurm.sh names.
test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow --numprocesses 2 --ignore tests/sweeps/test_slurm.py
	tests/with_slurm.sh $(BIN)/pytest -m slow tests/sweeps/test_slurm.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

REFERENCE := --dataset pacs --preset cpu --results results/reference

# Trains what the store lacks. It can be stopped and repeated.
reference: .venv/installed
	$(BIN)/bench run $(REFERENCE) --seeds 0,1,2 --methods dsbn,tent,dsbn+ga,tent+ga,fedavg+uniform,fedsr,fedsr+ga
	$(BIN)/bench reproduce table1 $(REFERENCE) --seeds 0
	$(BIN)/bench run $(REFERENCE) --seeds 0 --methods fedprox,fedprox+ga,ga:variant=supplement,ga:variant=released

# From a copy of the records alone, so that unfinished runs and local paths stay out.
reference-reports: .venv/installed
	rm -rf build/records reports/reference && mkdir -p build/records
	tar cf - results/reference/*/record.json results/reference/*/stage-*.json | tar xf - -C build/records
	cd build/records && ../../$(BIN)/bench report --results results/reference --suite all --out ../../reports/reference

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/installed
