# `make serve` and `make test` need only Python 3.11 or newer. Each first sets up .venv.
PYTHON ?= python3
# On a machine with an NVIDIA driver, the gpu extra is installed too. `make serve GPU=` leaves it out.
GPU ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu)
ARGS ?=
MUTATION_ARGS ?=
# More than two cores have, since many tests wait for other processes.
TEST_PROCESSES ?= 3

BIN := .venv/bin
comma := ,
install = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

export ORT_DISABLE_TELEMETRY := 1

.PHONY: serve test soak benchmark gpu-test lint format docs constraints

serve: .venv/.serve$(GPU)
	exec $(BIN)/nodewise serve $(ARGS)

test: lint build/node
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadfile $(ARGS)

soak: .venv/.dev$(GPU) build/node
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m tests.mutation $(MUTATION_ARGS)
	$(install) ".[soak]"
	$(BIN)/python -m tests.published
	$(BIN)/python -m tests.exports
	$(BIN)/python -m tests.runtimes.conformance
	$(if $(MODELS),$(BIN)/python -m tests.runtimes.models $(MODELS))

benchmark: .venv/.benchmark$(GPU)
	$(BIN)/python -m tests.benchmark $(ARGS)

# It installs nothing once it has been set up, so it then needs no network. ARGS="--device cpu" rehearses it.
gpu-test: .venv/.benchmark$(GPU)
	$(BIN)/python -m tests.gpu $(ARGS)

lint: .venv/.dev$(GPU)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev$(GPU)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: .venv/.dev$(GPU)
	$(BIN)/python -m tests.support.operator_table > docs/operators.md

constraints: .venv/.dev$(GPU)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --universal --all-extras --python-version 3.11 --upgrade \
		--no-annotate --no-header --quiet --output-file constraints.txt

# Without npm, the test of onnxruntime-web is skipped.
build/node:
	! command -v npm >/dev/null || npm install --silent --ignore-scripts --prefix $@ onnxruntime-web@1.31.1

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Set PYTHON to Python 3.11 or newer.")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.serve$(GPU): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing nodewise into .venv. This takes a minute or two, once."
	$(install) ".$(if $(GPU),[gpu])"
	@touch $@

.venv/.dev$(GPU): pyproject.toml constraints.txt | $(BIN)/python
	$(install) ".[dev$(if $(GPU),$(comma)gpu)]"
	@touch $@ .venv/.serve$(GPU)

.venv/.benchmark$(GPU): .venv/.dev$(GPU)
	$(install) ".[benchmark]"
	@touch $@
