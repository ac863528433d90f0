# Each target does its own set-up, in a .venv* folder here. ARGS goes to the command that it runs.
PYTHON ?= python3
HIVEMIND := .venv-hivemind

.PHONY: demo test test-lowest dist-check bench clean

demo: .venv-dev/installed
	.venv-dev/bin/zswarm demo $(ARGS)

test: .venv-tox/installed
	.venv-tox/bin/tox run -- $(ARGS)

test-lowest: .venv-tox/installed
	.venv-tox/bin/tox run -e lowest $(if $(ARGS),-- $(ARGS))

dist-check: .venv-tox/installed-build
	.venv-tox/bin/python tests/dist_check.py

bench: .venv-dev/installed-bench
ifndef ZSWARM_BENCH_HIVEMIND_PYTHON
	@$(MAKE) $(HIVEMIND)/installed || echo "hivemind did not install; the table goes without it."
endif
	.venv-dev/bin/python -m bench --json build/bench/results.json --plots build/bench $(ARGS)

clean:
	rm -rf .venv .venv-dev .venv-tox $(HIVEMIND) .tox build dist *.egg-info

.venv-dev/installed: setup.cfg
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-dev/installed-bench: .venv-dev/installed
	.venv-dev/bin/python -m pip install --quiet --editable '.[dev,bench]'
	touch $@

.venv-tox/installed:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/python -m pip install --quiet 'tox>=4.11'
	touch $@

.venv-tox/installed-build: .venv-tox/installed
	.venv-tox/bin/python -m pip install --quiet 'build>=1.4'
	touch $@

$(HIVEMIND)/installed: bench/requirements-hivemind.txt
	$(PYTHON) -m venv $(HIVEMIND)
	$(HIVEMIND)/bin/python -m pip install --quiet --requirement $<
	touch $@
