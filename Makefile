PYTHON ?= python3
BIN := .venv/bin
DEMO := .cache/demo
# Only the modules with examples: importing the others would start MPI or load torch.
DOCTESTED = $(shell grep -Rl --include='*.py' '>>> ' graphshard)
# The tests start hundreds of ranks, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full golden bench

# Fetch MiniLM, shard it over two ranks, run it, and check it against stock onnxruntime.
demo: export GRAPHSHARD_MODELS := $(DEMO)
demo: .venv-demo/installed
	.venv-demo/bin/python -m models minilm
	.venv-demo/bin/graphshard rewrite $(DEMO)/minilm/model.onnx $(DEMO)/out.onnx --mesh tp=2 --inputs $(DEMO)/minilm/inputs.npz
	.venv-demo/bin/graphshard run $(DEMO)/out.onnx --inputs $(DEMO)/minilm/inputs.npz --outputs $(DEMO)/outputs.npz
	.venv-demo/bin/graphshard verify $(DEMO)/minilm/model.onnx $(DEMO)/out.onnx --inputs $(DEMO)/minilm/inputs.npz

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --doctest-modules $(DOCTESTED)
	$(BIN)/pytest -n 2

# The tests that need real models or extra environments. Those of time-outs and signals run alone.
test-full: .venv/installed .venv-ort-training/installed .venv-openmpi/installed .venv-optimum/installed \
		.venv-clients/installed
	$(BIN)/pytest -m full --durations=10 -n 2 --dist worksteal --ignore tests/runtime
	$(BIN)/pytest -m full --durations=10 tests/runtime

# Rewrite the expected diffs under tests/golden. Read what changed before you commit it.
golden: .venv/installed
	GRAPHSHARD_REFRESH=1 $(BIN)/pytest tests/golden tests/lowering

# Time graphshard against its peers. Nothing else should be running.
bench: .venv-bench/installed
	.venv-bench/bin/python -m tools.bench

.venv/installed: EXTRA := dev
.venv-bench/installed: EXTRA := bench
.venv-demo/installed: EXTRA := demo
%/installed: pyproject.toml setup.py $(wildcard graphshard/runtime/native/*.[ch])
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRA)]"
	touch $@

# onnxruntime-training takes the place of onnxruntime, and Open MPI that of MPICH: mpi4py looks for
# MPI in the running environment. optimum-onnx needs an older transformers. All else comes from
# .venv, later on the path.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-ort-training/installed: PACKAGES := onnxruntime-training-cpu==1.19.2 mpich
.venv-openmpi/installed: PACKAGES := 'openmpi==5.*'
.venv-optimum/installed: PACKAGES := optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 \
	huggingface_hub==0.36.2 tokenizers==0.22.2 diffusers==0.35.2 requests urllib3 charset-normalizer mpich
.venv-ort-training/installed .venv-openmpi/installed .venv-optimum/installed: .venv/installed
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps $(PACKAGES)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/shared.pth"
	touch $@

# The server's clients bring many packages of their own. .venv comes first, so that pip finds torch.
.venv-clients/installed: .venv/installed
	$(PYTHON) -m venv --clear $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/shared.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 \
		'lm-eval[api]==0.4.13' accelerate guidellm==0.8.1 sentence-transformers==6.3.0
	touch $@
