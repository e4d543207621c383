# Every target that needs it creates .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Named by what these files hold, and not by their times: nbdev rewrites pyproject.toml at every export.
INSTALLED := .venv/.installed-$(firstword $(shell cat settings.ini setup.py pyproject.toml constraints.txt | cksum))
STUDIES := nbs/guide/tutorial.ipynb nbs/guide/steering_study.ipynb nbs/guide/thought_anchors.ipynb nbs/guide/labelling.ipynb nbs/guide/crop_study.ipynb nbs/guide/yamlbert_study.ipynb
EXECUTE := HF_HUB_DISABLE_PROGRESS_BARS=1 .venv/bin/jupyter execute --inplace --timeout=-1

.PHONY: help demo test test-slow lint export hooks docs bench lab

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 12

$(INSTALLED):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable '.[dev]'
	rm -f .venv/.installed-*
	touch $@

demo: $(INSTALLED) ## Find the experts that make a real model backtrack, and test them as it answers held-out problems
	.venv/bin/workbench run discover --temperature 0.7 --top-p 1 --max-new-tokens 192 --batch-size 80

test: $(INSTALLED) ## The notebooks and pytest, with no download
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 .venv/bin/nbdev-test --n-workers 2
	HF_HUB_OFFLINE=1 .venv/bin/pytest -q -n 2 --dist loadfile

test-slow: $(INSTALLED) ## Every model family, a real model, public data, the browser and the installed package
	.venv/bin/pytest -q -m slow -n 2 --dist loadfile

lint: $(INSTALLED) ## ruff, mypy, and a check that analysis_lib is what the notebooks export
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/python .ci/check_exports.py

export: $(INSTALLED) ## Format and clean the notebooks, export analysis_lib from them, and write each pipeline's parameters
	.venv/bin/ruff format -q
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-export
	.venv/bin/python tests/pipeline_notebooks.py

hooks: $(INSTALLED) ## Install nbdev's hooks, which merge and diff notebooks by cell and clean them on saving
	.venv/bin/nbdev-install-hooks

# One Quarto renders the whole site faster than several that are each given a list of pages.
docs: $(INSTALLED) ## Build the site into _docs, and README.md from nbs/index.ipynb
	@command -v quarto >/dev/null || { echo "make docs needs quarto on PATH. Get it from https://quarto.org, or:"; \
	  echo "  micromamba create -p .tools/quarto -c conda-forge quarto && micromamba run -p .tools/quarto make docs"; exit 2; }
	QUARTO="$$(command -v quarto)" PATH="$(CURDIR)/.ci/strict:$$PATH" .venv/bin/nbdev-docs --n-workers 1
	.venv/bin/python .ci/check_links.py
	.venv/bin/nbdev-readme
	sed -E -i.bak 's#(\]\(|src=")(guide|benchmarks)/#\1nbs/\2/#g; s#data-fig-alt#alt#' README.md && rm README.md.bak

bench: $(INSTALLED) ## Run the benchmarks and save their outputs; needs WORKBENCH_DATA, LLAMA_CPP and a quiet machine
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	KINETO_LOG_LEVEL=6 $(EXECUTE) $(filter-out %_cuda.ipynb,$(wildcard nbs/benchmarks/*.ipynb)) $(STUDIES)
	if .venv/bin/python -c 'import torch; exit(not torch.cuda.is_available())'; then $(EXECUTE) nbs/benchmarks/*_cuda.ipynb; fi
	.venv/bin/nbdev-clean

lab: $(INSTALLED) ## Open the notebooks in JupyterLab
	.venv/bin/jupyter lab nbs
