PYTHON ?= python$(file < .python-version)
NEXT_PYTHON ?= python3.15
BIN := .venv/bin
SOURCE := storage engine nodes scripts
ISOLATED := python tests/loopback.py
BEHAVIOUR := $(addprefix tests/engine/,test_running.py test_errors.py scheduler/test_recovery.py transport \
	graph/test_graphs.py checkpoints/test_resume.py observing)
CORE := tests/scripts/test_command.py $(addprefix tests/engine/,test_running.py test_errors.py test_surroundings.py \
	test_chains.py graph/test_keys_and_state.py scheduler/test_memory.py checkpoints pickling transport worker world)

.PHONY: demo test test-cluster test-torch test-next test-ray test-long chaos lint bench

# $(call install,INTERPRETER,ARGUMENTS) runs pip in the environment that holds the target, which it makes if need be.
define install
	@$(1) -c '' 2>/dev/null || { echo "$(1) is missing: install it, say with 'uv python install $(1:python%=%)'" >&2; exit 1; }
	@test "$$($(@D)/bin/python -V 2>&1)" = "$$($(1) -V)" || $(1) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $(2)
	@touch $@
endef

# $(call compile,ENVIRONMENT) does what installing a package does. Where Python may not write bytecode, each new
# process would otherwise compile all the source again.
compile = $(1)/bin/python -m compileall -q $(SOURCE) $(filter-out tests/test_%,$(wildcard tests/*.py))

.venv/core: setup.cfg .python-version
	$(call install,$(PYTHON),--editable .)

.venv/dev: setup.cfg .python-version
	$(call install,$(PYTHON),--editable '.[dev]')

# torch takes gigabytes, and the other tests must pass without it.
.venv-torch/ready: setup.cfg .python-version
	$(call install,$(PYTHON),--editable '.[test-torch]')

.venv-next/ready: setup.cfg
	$(call install,$(NEXT_PYTHON),--editable '.[test]')

.venv-bench/ready: setup.cfg .python-version benchmarks/requirements.txt
	$(call install,$(PYTHON),--editable . --requirement benchmarks/requirements.txt)

demo: .venv/core
	$(call compile,.venv)
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(call compile,.venv)
	$(BIN)/pytest -q -n 3 -m "not torch and not public"

test-cluster: .venv/dev
	$(call compile,.venv)
	$(BIN)/$(ISOLATED) $(BIN)/pytest -q --executor=ray @tests/engine/cluster/short.txt

test-torch: .venv-torch/ready
	$(call compile,.venv-torch)
	.venv-torch/bin/pytest -q -n 2 -m torch

# The core on the next Python, for which Ray has no build.
test-next: .venv-next/ready
	$(call compile,.venv-next)
	.venv-next/bin/pytest -q -n 3 -m "not torch and not public" $(CORE)

# The behaviour tests again, on a cluster of three Ray nodes.
test-ray: .venv/dev
	$(call compile,.venv)
	$(BIN)/$(ISOLATED) $(BIN)/pytest -q --executor=ray -m "not one_machine and not torch" tests/engine/cluster $(BEHAVIOUR)

test-long: .venv/dev
	$(call compile,.venv)
	$(BIN)/pytest -q -n 2 -m "not torch" --hypothesis-profile=long --timeout=0

# Random graphs in real processes, until 10,000 of those have been killed.
chaos: .venv/dev
	$(call compile,.venv)
	$(BIN)/python tests/chaos.py

# mypy and import-linter find the namespace package through a link named after it.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root=$$(mktemp -d) && trap 'rm -r "$$root"' EXIT && ln -s "$(CURDIR)" "$$root/headrace" && cd "$$root" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file headrace/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix headrace/,$(SOURCE)) && \
	"$(CURDIR)/$(BIN)/lint-imports" --config headrace/pyproject.toml --no-cache

bench: .venv-bench/ready
	$(call compile,.venv-bench)
	.venv-bench/bin/$(ISOLATED) .venv-bench/bin/python -m benchmarks $(ROWS)
