# make shards [DATASET=…] [OUT=…] [TOKENIZER=…] [MAX_SEQ_LEN=…] [MAX_TOKENS=…] [RUNNER=…] [ARGS=…]
#             [PROJECT=…] [REGION=…], for Dataflow
# make test | test-integration | lint | bench | bench-quick | worker
# make gpu [PYTHON=…] [ARGS=…]

PYTHON ?= python3
BIN := .venv/bin

# Values reach the shell through the environment, so spaces, quotes and $ in them stay text.
# Only ARGS is split into words. A variable of the same name in the caller's environment is ignored.
PASSED := DATASET OUT TOKENIZER MAX_SEQ_LEN MAX_TOKENS RUNNER PROJECT REGION
given = $(if $(filter command line,$(origin $1)),$(value $1))
$(foreach name,$(PASSED),$(eval override export $(name) := $$(call given,$(name))))
ARGS :=

# Clouds and clusters need their own libraries.
mentions = $(findstring $1,$(DATASET) $(OUT) $(RUNNER) $(ARGS))
EXTRAS := $(if $(call mentions,gs://)$(call mentions,DataflowRunner),gcp) \
	$(if $(call mentions,s3://),s3) $(if $(call mentions,DaskRunner),dask)

.PHONY: shards test test-integration lint links bench bench-quick gpu worker

# The default OUT is out/<DATASET>, less whatever would lead out of out/, look like a glob or hold a secret.
shards: .venv/build.ready $(EXTRAS:%=.venv/%.ready)
	@$(MAKE) --silent --no-print-directory .venv/worker.ready >&2 || true
	@dataset="$${DATASET:-$(if $(filter --config --config=%,$(ARGS)),,demo)}"; \
	name=$$(printf %s "$$dataset" | sed -E '/^https?:/s#\?.*##; s#^[a-z0-9]+://([^/]*@)?##; s#\.+/#/#g; s#[][*?:~]#_#g; s#^[/.]+##'); \
	out="$${OUT:-$${dataset:+out/$${name:-dataset}}}"; \
	export SHARDMILL_FAST_PYTHON="$${SHARDMILL_FAST_PYTHON-.venv/worker/bin/python}"; \
	exec $(BIN)/shardmill build $${dataset:+"$$dataset"} $${out:+--out "$$out"} \
		$${TOKENIZER:+--tokenizer "$$TOKENIZER"} $${MAX_SEQ_LEN:+--max-seq-len "$$MAX_SEQ_LEN"} \
		$${MAX_TOKENS:+--max-tokens "$$MAX_TOKENS"} $${RUNNER:+--runner "$$RUNNER"} $(ARGS) \
		$(if $(PROJECT)$(REGION),$(if $(filter --,$(ARGS)),,--)) \
		$${PROJECT:+"--project=$$PROJECT"} $${REGION:+"--region=$$REGION"}

test: .venv/dev.ready .venv/worker.ready
	$(BIN)/pytest -n 2 -m 'not integration' $(ARGS)

test-integration: .venv/dev.ready .venv/worker.ready
	$(BIN)/pytest -n 2 -m integration $(ARGS)

lint: .venv/dev.ready links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache

# The checkout, laid out as the package that it installs as.
links:
	@mkdir -p build/links/shardmill
	@for name in schemas loader pipelines; do ln -sfn ../../../$$name build/links/shardmill/$$name; done

bench: .venv/build.ready
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-quick: .venv/build.ready
	$(BIN)/python benchmarks/bench.py --quick $(ARGS)

# In the caller's own Python, which has the right torch for its GPU. It installs nothing, and needs no network.
gpu: links
	PYTHONPATH="$$PWD/build/links$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(ARGS)

# The workers' environment is the launcher's with tokenizers 1.x in front, which transformers would refuse.
# A build takes it only for a tokenizer that nothing else makes fast, so `shards` can do without it.
worker: .venv/build.ready .venv/worker.ready

.venv/worker.ready: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -m venv --clear --without-pip .venv/worker
	@packages='import site; print(site.getsitepackages()[0])'; own=$$(.venv/worker/bin/python -c "$$packages"); \
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$own/launcher.pth"; \
	$(BIN)/pip install --quiet --no-deps --target "$$own" 'tokenizers>=1,<2' >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardmill needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv >&2

.venv/%.ready: pyproject.toml | $(BIN)/pip
	@echo "Installing shardmill[$*] into .venv/; the first time takes a few minutes." >&2
	@$(BIN)/pip install --quiet --editable '.[$*]' >&2
	@touch $@
