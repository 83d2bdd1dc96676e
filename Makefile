PYTHON ?= python3
# Installed only where PYTHON has no torch.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Bytecode is made for the modules that are imported, and not for all that pip installs.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# One build folder serves every install, so that nothing is compiled twice. With no GPU, only the tests that build the
# CUDA kernel themselves need it.
ROWSEED_CUDA ?= $(if $(shell command -v nvidia-smi),,0)
BUILD := ROWSEED_CUDA=$(ROWSEED_CUDA) $(INSTALL) --no-build-isolation --config-settings build-dir=$(VENV)/build --editable
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
ENGINES := $(patsubst tests/engines/%/setup.sh,%,$(wildcard tests/engines/*/setup.sh))

.PHONY: gpu-report gpu-peers wheel demo test test-quick test-whole test-statistics fuzz test-engines check-hosts lint install

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test test-whole: $(VENV)/.dev
	$(PYTEST) $(if $(filter test-whole,$@),--whole)

test-quick: $(VENV)/.dev
	$(PYTEST) --quick tests/api tests/backends/test_against_reference.py \
	  $(addprefix tests/core/test_,arguments.py derivatives.py memory.py) $(addprefix tests/project/test_,docstrings.py promises.py)

test-statistics: $(VENV)/.dev
	$(BIN)/python -m pytest -v tests/long_runs

fuzz: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m native.fuzz $(if $(MINUTES),--minutes $(MINUTES))

test-engines: $(VENV)/.dev
	rm -rf build/wheel && ROWSEED_CUDA=0 $(BIN)/python -m build --wheel --outdir build/wheel
	failed=; for engine in $(ENGINES); do \
	  WHEEL=$$(ls build/wheel/*.whl) PYTHON=$(PYTHON) tests/engines/run.sh $$engine || failed="$$failed $$engine"; \
	done; test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

check-hosts: $(VENV)/.installed
	$(BIN)/python tests/engines/check_hosts.py $(HOSTS)

# It has no network to install from, so it uses PYTHON's own packages. See docs/gpu.md.
gpu-report: $(if $(REHEARSAL),$(VENV)/.dev)
	$(if $(REHEARSAL),$(BIN)/python,$(PYTHON)) -m bench.gpu.driver $(STAGES) $(if $(OUT),--out '$(OUT)') \
	  $(if $(REHEARSAL),--rehearsal tests/bench/rehearse.py) $(if $(MINUTES),--minutes $(MINUTES))

gpu-peers: $(VENV)/.torch
	$(BIN)/python -m bench.gpu.pack_peers $(if $(CAPABILITY),--capability $(CAPABILITY)) \
	  $(if $(GPU_PYTHON),--python $(GPU_PYTHON))

# A wheel as it is released, with the CUDA kernel. It needs nvcc 12.8 or 12.9, on the path or in CUDACXX.
wheel:
	ROWSEED_CUDA=release $(PYTHON) -m pip wheel --no-deps --wheel-dir '$(or $(OUT),dist)' .

# mypy needs the three source folders laid out as they are in the wheel.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	rm -rf build/typed && mkdir -p build/typed && cp -r python/rowseed build/typed && cp -r bench kernels build/typed/rowseed
	$(BIN)/mypy build/typed/rowseed examples

install: $(VENV)/.installed

# A .pth file finds PYTHON's torch even when PYTHON is itself in a virtual environment.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if outer=$$($(PYTHON) -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' 2>/dev/null); \
	then echo "$$outer" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/outer-torch.pth"; \
	else $(INSTALL) '$(TORCH)'; fi
	touch $@

SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

$(VENV)/.tools: $(VENV)/.torch pyproject.toml
	$(INSTALL) 'scikit-build-core>=0.11' 'nanobind>=2.4' cmake ninja
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(SOURCES)
	ROWSEED_CPU=native $(BUILD) '.[transformers]'
	touch $@

$(VENV)/.dev: $(VENV)/.tools $(SOURCES)
	$(BUILD) '.[dev]'
	touch $(VENV)/.installed $@
