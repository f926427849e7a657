PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Compiling all of PyTorch as it installs takes minutes, so Python must keep what it compiles later.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: consumers demo lint pytest test

demo: .venv/core-installed
	$(BIN)/laneweave demo

# mypy uses one core, so it runs beside the tests.
test: .venv/all-installed consumers
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/all-installed consumers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	touch $@

.venv/all-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -e '.[camera,cluster,gis,llm,train,dev]'
	touch $@ .venv/core-installed

# The programs that read exports back in the tests are built for older Pythons, on x86-64 Linux. Without them, those
# tests skip.
consumers: .venv/lanelet2/installed .venv/opendrive/installed

PIP_INSTALL = $(BIN)/pip --python $(@D)/bin/python install --quiet --disable-pip-version-check --no-compile

.venv/lanelet2/installed: | $(BIN)/pip
	-which -a python3.13 python3.12 python3.11 | while read -r older; do \
	  "$$older" -m venv --clear --without-pip $(@D) 2>/dev/null && \
	  $(PIP_INSTALL) 'lanelet2>=1.2.3' && \
	  touch $@ && break; \
	done

.venv/opendrive/installed: | $(BIN)/pip
	-which -a python3.12 python3.11 | while read -r older; do \
	  "$$older" -m venv --clear --without-pip $(@D) 2>/dev/null && \
	  $(PIP_INSTALL) --only-binary :all: 'asam-qc-opendrive>=1.0' 'carla>=0.9.16' 'eclipse-sumo>=1.29' && \
	  touch $@ && break; \
	done
