# Every target creates the environment that it needs. To choose the interpreter: make test PYTHON=python3.12

NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p $(NEW_ENOUGH) 2>/dev/null && echo $$p && exit; done; echo python3)
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check --no-compile

.PHONY: help lab app site test lint browser oracle wheel bench traces fit notebooks

help:
	@sed -n 's/^\([a-z]*\):.*## /make \1: /p' Makefile

lab: .venv/.has-test ## open the notebooks in JupyterLab
	$(BIN)/gpumodel lab notebooks $(ARGS)

app: .venv/.has-test ## open the explorer as a web page
	$(BIN)/gpumodel app $(ARGS)

site: .venv/.has-test site/node_modules/.package-lock.json build/site-packages/.complete ## build the static site in build/site (needs Node.js)
	$(BIN)/python site/build.py

test: .venv/.has-test ## run the tests, and check every output stored in the notebooks
	$(BIN)/pytest --nbval tests notebooks $(ARGS)

lint: .venv/.has-dev ## check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

browser: .venv/.has-dev site ## drive the notebooks, the app and the site in Chromium and Firefox, which must be on PATH
	$(BIN)/pytest tests/browser $(ARGS)

oracle: .venv-oracle/.has-torch ## check parameters, FLOPs and bytes against PyTorch
	.venv-oracle/bin/pytest tests/oracle $(ARGS)

wheel: .venv/.has-test ## install a wheel in a new environment, and use it away from this folder
	$(BIN)/pytest tests/wheel $(ARGS)

bench: .venv/.has-dev .venv/.has-peer site ## time the model beside llm-analysis, and the explorer in Chromium
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/repaint.py

traces: .venv-oracle/.has-torch ## trace the presets in data/traces again (only some: ONLY="sdxl-unet ...")
	.venv-oracle/bin/python -m tests.oracle.traces $(ONLY)

fit: .venv/.has-test ## refit the constants to the measurements (only some: ONLY=training or inference)
	$(BIN)/python -m gpumodel.calibration.fit $(ONLY)

notebooks: .venv/.has-test ## run the notebooks and store their outputs (only some: ONLY="notebooks/A.ipynb ...")
	$(BIN)/python -m tests.refresh_notebooks $(ONLY)

.venv/bin/pip .venv-oracle/bin/pip:
	@$(PYTHON) $(NEW_ENOUGH) 2>/dev/null || { \
		echo "gpumodel needs Python 3.11 or newer, and '$(PYTHON)' is not. Name one: make PYTHON=/path/to/python ..."; \
		exit 1; } >&2
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.has-test .venv/.has-dev: .venv/.has-%: pyproject.toml | .venv/bin/pip
	@echo "Installing into .venv. The first time, this takes a minute or two."
	$(BIN)/python $(PIP) --editable '.[$*]'
	@touch $@ .venv/.has-test

# llm-analysis asks for transformers and more, which the part that is timed does not use.
.venv/.has-peer: | .venv/bin/pip
	$(BIN)/python $(PIP) fire
	$(BIN)/python $(PIP) --no-deps llm-analysis==0.2.2
	@touch $@

.venv-oracle/.has-torch: pyproject.toml | .venv-oracle/bin/pip
	.venv-oracle/bin/python $(PIP) torch==2.13.0 transformers==5.27.1 peft==0.22.0 accelerate==1.16.0 trl==1.20.0 \
		deepspeed==0.20.3 diffusers==0.43.0 --editable '.[test]'
	.venv-oracle/bin/python $(PIP) --no-deps axolotl==0.19.0 addict==2.4.0 colorama==0.4.6 # for its config's schema
	@touch $@

site/node_modules/.package-lock.json: site/package-lock.json
	@command -v npm >/dev/null || { echo "The site needs Node.js 18 or newer, with npm." >&2; exit 1; }
	cd site && npm ci --no-audit --no-fund --loglevel=error

build/site-packages/.complete: site/requirements.txt | .venv/bin/pip
	rm -rf $(@D)
	$(BIN)/python $(PIP) --target $(@D) --requirement $< --require-hashes --no-deps --only-binary :all: \
		--python-version 3.14 --ignore-requires-python --platform pyemscripten_2026_0_wasm32 --platform manylinux2014_x86_64
	@touch $@
