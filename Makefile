# Each target does its own set-up, in a .venv* folder here. ARGS goes to the command that it runs.
PYTHON ?= python3
HIVEMIND := .venv-hivemind
QUICK_TESTS := tests/wire tests/protocol tests/tensors tests/net tests/testing

.PHONY: demo check lint test-quick test test-long test-lowest test-gpu dist-check bench clean

demo: .venv-dev/installed
	.venv-dev/bin/zswarm demo $(ARGS)

# Side by side, since mypy uses only one core.
check: .venv-dev/installed-check
	@$(MAKE) --no-print-directory --jobs 2 --keep-going lint test-quick

lint: .venv-dev/installed-check
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

# Finding a planted bug takes hundreds of schedules, and tests only the simulator.
test-quick: .venv-dev/installed-check
	.venv-dev/bin/pytest --quiet --numprocesses 2 --dist worksteal -m 'not slow and not netns' \
		-k 'not planted' $(QUICK_TESTS) $(ARGS)

test: .venv-tox/installed
	.venv-tox/bin/tox run -- $(ARGS)

test-long: .venv-tox/installed
	.venv-tox/bin/tox run -- -m long $(ARGS)

test-lowest: .venv-tox/installed
	.venv-tox/bin/tox run -e lowest $(if $(ARGS),-- $(ARGS))

# The tests that `make test` runs on a simulated device. Without a GPU it fails, and does not skip.
test-gpu: .venv-dev/installed-check
	.venv-dev/bin/python -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	ZSWARM_TEST_DEVICE=cuda .venv-dev/bin/pytest tests/device $(ARGS)
	.venv-dev/bin/python -m bench training --device cuda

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

# mypy reads the frameworks that zswarm.integrations imports, which come with the examples.
.venv-dev/installed-check: .venv-dev/installed
	.venv-dev/bin/python -m pip install --quiet --editable '.[dev,examples,test]'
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
