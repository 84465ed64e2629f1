PYTHON ?= python3
BIN := .venv/bin
SOURCE := storage engine nodes scripts
ISOLATED := python tests/loopback.py
BEHAVIOUR := $(patsubst %,tests/test_%.py,running recovery errors values graphs resume seeing)

.PHONY: compiled demo test test-ray test-long lint bench

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# As an installed package is. Where Python may not write bytecode, each new process would compile it all again.
compiled: .venv/ready
	$(BIN)/python -m compileall -q $(SOURCE)

demo: compiled
	$(BIN)/python examples/demo.py

test: compiled
	$(BIN)/pytest -q -n 2
	$(BIN)/$(ISOLATED) $(BIN)/pytest -q --executor=ray @tests/cluster/short.txt

# The behaviour tests again, on a cluster of three Ray nodes.
test-ray: compiled
	$(BIN)/$(ISOLATED) $(BIN)/pytest -q --executor=ray -m "not one_machine" tests/cluster $(BEHAVIOUR)

test-long: compiled
	$(BIN)/pytest -q -n 2 --hypothesis-profile=long --timeout=0

# mypy finds the namespace package through a link named after it.
lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root=$$(mktemp -d) && trap 'rm -r "$$root"' EXIT && ln -s "$(CURDIR)" "$$root/headrace" && cd "$$root" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file headrace/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix headrace/,$(SOURCE))

# The peers are heavy, so they get an environment of their own.
.venv-bench/ready: setup.cfg benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

bench: .venv-bench/ready
	.venv-bench/bin/python -m compileall -q $(SOURCE)
	.venv-bench/bin/$(ISOLATED) .venv-bench/bin/python -m benchmarks $(ROWS)
