import re
import shutil

import pytest

from tests.examples.test_average import run_example


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_distilgpt2_gets_two_epochs_through_a_night_and_is_pulled(pytestconfig, tmp_path):
    flags = "--samples", "12", "--optimizer", "sgd", "--output", tmp_path / "run"
    try:
        output = run_example(pytestconfig.rootpath, "whole_run_distilgpt2.py", *flags)
    finally:
        shutil.rmtree(tmp_path)  # over 1 GB
    kept = re.search(r"All trainers have stopped.\nKeeping 'distilgpt2' from step (\d+)\.", output)
    assert f"third joins at step {kept[1]}" in output or f"fourth joins at step {kept[1]}" in output
    assert "the run's last" in output and "both peers, after 24 samples" in output
    before, after = re.search(r"held-out loss (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before)
