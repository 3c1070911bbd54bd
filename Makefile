PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-slow lint

$(BIN)/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# OpenVINO needs an older NumPy than users get, so it has a directory of its own.
.venv/int8: $(BIN)/.installed
	$(BIN)/pip install --quiet --upgrade --target $@ nncf openvino

demo: $(BIN)/.installed
	$(BIN)/python scripts/eval_ood.py --postprocessor replica_knn

test: $(BIN)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: $(BIN)/.installed .venv/int8
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow
	PYTHONPATH=.venv/int8 $(BIN)/pytest tests/backbones/test_int8.py tests/deploy -k test_int8

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/zensical build --strict --clean
