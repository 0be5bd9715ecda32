# `make test`, `make demo` and `make bench` each set up .venv first.
# `make test PYTHON=python` uses an environment that already has everything.
# The S3 tests start SeaweedFS's `weed`: from PATH, or else installed here with micromamba or conda.
# TORCH names the build to install, such as TORCH=torch==2.11.0.

TORCH ?= torch==2.13.0
ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/.ready
PACKERS := .venv-packers/.ready
S3_SERVER := $(if $(shell command -v weed),,.venv-s3/bin/weed)
endif

CONDA ?= $(firstword $(foreach it,micromamba mamba conda,$(shell command -v $(it))))
BUNDLE := build/demo.bundle
# Other people's CUDA, for the tests to compile. Only their headers are used.
HEADER_WHEELS := 'nvidia-cutlass==4.2.*' nvidia-curand-cu12

# The oldest and the newest vLLM that the plugin supports, each with the versions that only it needs.
VLLM_RELEASES := 0.26.0 0.35.0
VLLM_0.26.0 := compressed-tensors==0.17.0 openai-harmony==0.0.8
VLLM_0.35.0 := compressed-tensors==0.20.1 oss-harmony==0.0.12

.PHONY: test test-vllm test-oldest-torch demo bench

test: $(SETUP) $(S3_SERVER) $(PACKERS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8

# vLLM's whole engine with no GPU, in an environment of its own. `make test-vllm-0.26.0` runs one.
test-vllm: $(VLLM_RELEASES:%=test-vllm-%)

test-vllm-%: .venv-vllm/%/.ready
	PYTHONPATH=$(CURDIR)/.venv-vllm/$*:$(CURDIR)/tests/support/vllm/site:$(CURDIR)/tests \
		CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 OMP_NUM_THREADS=1 \
		.venv-vllm/bin/python -m pytest -q -n auto --maxprocesses 4 -m 'not gpu' tests/integrations/vllm

# The operators on the oldest torch that they support, in an environment of its own.
test-oldest-torch: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest -q -n auto --maxprocesses 8 \
		tests/ops/host tests/ops/attention tests/ops/moe tests/integrations

demo: $(SETUP)
	$(PYTHON) -m jitcache prebuild examples/kernels.toml --bundle $(BUNDLE)
	$(PYTHON) -m jitcache ls --bundle $(BUNDLE)
	JITCACHE_BUNDLE=$(BUNDLE) JITCACHE_FROZEN=1 $(PYTHON) examples/decode.py

bench: $(SETUP)
	$(if $(SETUP),$(PYTHON) -m pip install -q -e '.[bench]')
	$(PYTHON) -m benchmarks --chart docs/speed.svg

.venv/.ready: pyproject.toml Makefile
	python3 -m venv .venv
	$(PYTHON) -m pip install -q '$(TORCH)' -e '.[dev,cu13,s3,dask]'
	$(PYTHON) -m pip install -q --no-deps $(HEADER_WHEELS)
	touch $@

# Only their Python files are used, and auto-gptq has no wheel for a later Python.
.venv-packers/.ready: tests/support/packers.txt | $(SETUP)
	rm -rf $(@D)
	$(PYTHON) -m pip install -q --no-deps --no-compile --only-binary :all: \
		--python-version 3.11 --target $(@D) -r $<
	find $(@D) -name '*.so' -delete
	touch $@

.venv-oldest/.ready: pyproject.toml
	python3 -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -q torch==2.7.0 -e '.[dev,cu12]'
	touch $@

.venv-vllm/.ready: pyproject.toml tests/support/vllm/requirements.txt
	python3 -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install -q '$(TORCH)' -e '.[dev]' -r tests/support/vllm/requirements.txt
	touch $@

# The wheel's own requirements are gigabytes of CUDA, and its compiled libraries need them.
.PRECIOUS: .venv-vllm/%/.ready
.venv-vllm/%/.ready: .venv-vllm/.ready Makefile
	rm -rf $(@D)
	.venv-vllm/bin/python -m pip install -q --no-deps --no-compile --only-binary :all: \
		--target $(@D) vllm==$* $(VLLM_$*)
	find $(@D)/vllm -name '*.so' -delete
	touch $@

.venv-s3/bin/weed:
	$(if $(CONDA),$(CONDA) create -q -y -p $(CURDIR)/.venv-s3 --override-channels -c conda-forge \
		'seaweedfs>=4.18',@echo "no micromamba or conda to install SeaweedFS: the S3 tests will skip")
