PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint bench

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/pytest -q -n 2

test-long: .venv/ready
	$(BIN)/pytest -q -n 2 --hypothesis-profile=long --timeout=0

# mypy finds the namespace package through a link named after it.
lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root=$$(mktemp -d) && trap 'rm -r "$$root"' EXIT && ln -s "$(CURDIR)" "$$root/headrace" && cd "$$root" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file headrace/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		headrace/storage headrace/engine headrace/nodes headrace/scripts

# The peers are heavy, so they get an environment of their own.
.venv-bench/ready: setup.cfg benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ROWS)
