PYTHON ?= python3
VENV ?= .venv
RUNS ?= 10
SEED ?= 0
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal --ignore tests/integrations --ignore tests/ray_cluster

# Releases of NVRTC for `make test-versions`, each with its headers and nvJitLink. `make test` has the newest.
VERSIONS := 13.0.88 12.9 12.1
series = $(shell echo $(1) | cut -d. -f1,2)
wheels_13 = 'nvidia-cuda-nvrtc==$(1).*' 'nvidia-cuda-cccl==$(call series,$(1)).*' \
	$(foreach name,cuda-runtime cuda-crt nvjitlink,'nvidia-$(name)==$(call series,$(1)).*')
wheels_12 = $(foreach name,cuda-nvrtc cuda-runtime cuda-cccl cuda-nvcc nvjitlink,'nvidia-$(name)-cu12==$(1).*')

# conda-forge's oldest and newest Python, for `make test-conda`. A bug in 3.10.0's dataclasses breaks pytest itself.
CONDA_PYTHONS := 3.10.1 3.15
CORE_TESTS := tests/answers tests/base tests/pool tests/service/test_run.py tests/workers/test_checkpoints.py \
	tests/workers/test_workers.py tests/workers/test_checkpoint_bytes.py::test_cub

.PHONY: bytecode demo test test-versions test-conda test-lowest test-integrations test-ray lint bench bench-ray soak soak-answers

demo: $(VENV)/.has-test
	$(BIN)/nvrtcpool sweep examples/matmul.cu --arch sm_90 --block TX,TY \
		--param TX=8,16 --param TY=8,16 --param WORK=1..8*2 --param DEPTH=8,64 \
		--out build/demo --report build/demo/sweep.html

# An installed package has its bytecode. Without it, each program that a test starts takes twice as long.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q src worker benchmarks tests/support.py

test: $(VENV)/.has-test bytecode
	$(PYTEST) $(ARGS)

test-versions: $(VERSIONS:%=test-version-%)

test-version-%: $(VENV)/.has-test .toolkits/%/.installed
	NVRTC_PATH=$$(echo $(CURDIR)/.toolkits/$*/nvidia/*/lib/libnvrtc.so.*) $(PYTEST) -m release $(ARGS)

test-conda: $(CONDA_PYTHONS:%=test-conda-%)

test-conda-%: .toolkits/python-%/bin/python
	rm -rf build/cache-$*
	NVRTCPOOL_CACHE_DIR=$(CURDIR)/build/cache-$* \
		$(MAKE) test demo PYTHON=$< VENV=.venv-conda-$* ARGS='$(CORE_TESTS) $(ARGS)'

# The command, on the lowest release of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet --disable-pip-version-check . \
		$$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml) \
		$(call wheels_12,12.9)
	for command in --help 'sweep --help' doctor targets \
		'sweep tests/cases/changed_by_debug.cu --arch sm_90 --no-cache --report build/lowest/sweep.html'; \
		do build/lowest/bin/nvrtcpool $$command >/dev/null || exit; done

test-integrations: $(VENV)/.has-integrations
	$(BIN)/pytest tests/integrations $(ARGS)

test-ray: $(VENV)/.has-ray
	tests/ray_cluster/loopback-only $(BIN)/pytest tests/ray_cluster $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# CUTLASS's headers clash with the newest CCCL, so its sweep runs on an older release.
bench: $(VENV)/.has-bench .toolkits/13.0.88/.installed .toolkits/cutlass/.installed bytecode
	CUTLASS_INCLUDE=$(CURDIR)/.toolkits/cutlass/cutlass_library/source/include \
		CUTLASS_NVRTC=$(CURDIR)/.toolkits/13.0.88/nvidia/cu13/lib/libnvrtc.so.13 $(BIN)/python benchmarks/run.py $(ARGS)

bench-ray: $(VENV)/.has-ray
	tests/ray_cluster/loopback-only $(BIN)/python benchmarks/run.py ray $(ARGS)

soak: $(VENV)/.has-bench soak-answers
	$(BIN)/python benchmarks/one_crash.py
	$(BIN)/python benchmarks/soak.py $(ARGS)

# With a second release of NVRTC, for jobs that differ in their library.
soak-answers: $(VENV)/.has-test .toolkits/13.0.88/.installed bytecode
	$(PYTEST) tests/answers -rP --show-capture=stdout --timeout 0 --soak $(RUNS) --seed $(SEED)

# The pip that comes with an early 3.10 cannot make an editable install.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check 'pip>=21.3'

.PRECIOUS: $(VENV)/.has-% .toolkits/%/.installed .toolkits/python-%/bin/python
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cu13,test,$*]'
	@touch $@

.toolkits/python-%/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.toolkits/python-$* --override-channels --channel conda-forge python=$*

.toolkits/cutlass/.installed: | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) 'nvidia-cutlass==4.2.*'
	@touch $@

.toolkits/%/.installed: | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target .toolkits/$* \
		$(call wheels_$(firstword $(subst ., ,$*)),$*)
	@touch $@
