import re
import subprocess
import sys

import pytest


def run_example(root, name, *arguments):
    command = [sys.executable, root / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_four_processes_average_a_small_model(pytestconfig):
    output = run_example(pytestconfig.rootpath, "average_small_model.py")
    assert output.count("averaged with 3 others") == 4
    assert "All hold the same 1,315,072 weights" in output


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.long
def test_four_processes_average_distilgpt2_exactly_and_as_int8(pytestconfig):
    output = run_example(pytestconfig.rootpath, "average_distilgpt2.py")
    errors = dict(re.findall(r"(\w+): all 4 are bit-identical .* within (\S+) of", output))
    assert float(errors["none"]) <= 1e-6 < float(errors["int8"]) <= 2 / 253
