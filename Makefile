PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs shipped reference reference-reports leaderboard leaderboard-report fedclip-report

demo: .venv/installed
	$(BIN)/bench run --methods fedsr,fedsr+ga

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# These need a C++ compiler, pdflatex, Chromium and CLIP's weights, and root and the Debian packages that tests/with_slurm.sh names.
test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow --numprocesses 2 --ignore tests/launch/test_slurm.py
	tests/with_slurm.sh $(BIN)/pytest -m slow tests/launch/test_slurm.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

# Records the built-in parts' source as the shipped one. Raise the `version` of a part whose results change.
shipped: .venv/installed
	$(BIN)/python -m feddg_bench.config.shipped

REFERENCE := --dataset pacs --preset cpu --set precision=auto --results results/reference

# Trains what the store lacks. It can be stopped and repeated.
reference: .venv/installed
	$(BIN)/bench run $(REFERENCE) --seeds 0,1,2 --methods dsbn,tent,dsbn+ga,tent+ga,fedavg+uniform,fedsr,fedsr+ga
	$(BIN)/bench reproduce table1 $(REFERENCE) --seeds 0
	$(BIN)/bench run $(REFERENCE) --seeds 0 --methods fedprox:mu=0.1,fedprox:mu=0.1+ga,ga:variant=supplement,ga:variant=released

# Trains what the shipped leaderboard lacks, and replaces its bundle. It can be stopped and repeated.
LEADERBOARD := bench/feddg_bench/reporting/suites/leaderboard.zip
leaderboard: .venv/installed
	$(BIN)/bench reproduce leaderboard --reuse $(LEADERBOARD) --results build/leaderboard --reports build/reports
	$(BIN)/bench bundle --suite leaderboard --brief --results build/leaderboard --out $(LEADERBOARD)
	rm -r build/leaderboard
	$(MAKE) leaderboard-report

leaderboard-report: .venv/installed
	$(BIN)/bench compare --reports reports/leaderboard

# Reports are made from a copy of the records alone, so that unfinished runs and local paths stay out.
define copy_records
	rm -rf build/records reports/$(1) && mkdir -p build/records
	find results/$(1) -name record.json -o -name 'stage-*.json' | tar cf - -T - | tar xf - -C build/records
endef
REPORT := cd build/records && ../../$(BIN)/bench report

reference-reports: .venv/installed
	$(call copy_records,reference)
	$(REPORT) --results results/reference --suite all --out ../../reports/reference

fedclip-report: .venv/installed
	$(call copy_records,fedclip)
	$(REPORT) --results results/fedclip --suite fedclip --out ../../reports/fedclip

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/installed
