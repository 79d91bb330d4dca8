# PYTHON only downloads uv. uv then finds or downloads the interpreter in .python-version.
PYTHON ?= python3
UV_VERSION := 0.14.0
UV := .uv/$(UV_VERSION)/uv
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
INSTALL := $(UV) pip install --python .venv --constraints constraints.txt --editable

# uv compiles no bytecode, so Python must cache the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-cluster lint constraints
.DELETE_ON_ERROR:

run: .venv/ready
	$(BIN)/slutune sweep search_spaces/quickstart.yaml

test: .venv/ready-dev
	$(PYTEST) -m "not cluster"

test-cluster: .venv/ready-dev
	$(PYTEST) -m cluster

lint: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Upgrades every pin. Each torch build selects its own CUDA packages, so those are not pinned.
constraints: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --upgrade --quiet --no-annotate \
	    --python-version $$(cat .python-version) --python-platform linux \
	    --custom-compile-command 'make constraints' --output-file constraints.txt
	sed -i -E '/^(nvidia-|cuda-|triton=)/d' constraints.txt

$(UV):
	$(PYTHON) tools/install_uv.py $(UV_VERSION) $@

.venv/created: .python-version | $(UV)
	$(UV) venv --clear --seed .venv
	touch $@

.venv/ready: .venv/created pyproject.toml constraints.txt | $(UV)
	$(INSTALL) .
	touch $@

.venv/ready-dev: .venv/created pyproject.toml constraints.txt | $(UV)
	$(INSTALL) '.[dev]'
	touch .venv/ready $@
