# Each target does its own set-up, in a .venv* folder here. ARGS goes to the command that it runs.
PYTHON ?= python3
HIVEMIND := .venv-hivemind

.PHONY: demo test bench clean

demo: .venv/installed
	.venv/bin/zswarm demo $(ARGS)

test: .venv-tox/installed
	.venv-tox/bin/tox run -- $(ARGS)

bench: .venv/installed-bench
ifndef ZSWARM_BENCH_HIVEMIND_PYTHON
	@$(MAKE) $(HIVEMIND)/installed || echo "hivemind did not install; the table goes without it."
endif
	.venv/bin/python -m bench --json build/bench/results.json --plots build/bench $(ARGS)

clean:
	rm -rf .venv .venv-tox $(HIVEMIND) .tox build dist *.egg-info

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed
	.venv/bin/python -m pip install --quiet --editable '.[dev,bench]'
	touch $@

.venv-tox/installed:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/python -m pip install --quiet 'tox>=4.11'
	touch $@

$(HIVEMIND)/installed: bench/requirements-hivemind.txt
	$(PYTHON) -m venv $(HIVEMIND)
	$(HIVEMIND)/bin/python -m pip install --quiet --requirement $<
	touch $@
