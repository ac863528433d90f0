import re

import pytest

from tests.examples.test_average import run_example


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_late_joiner_loads_distilgpt2_with_adam_in_little_extra_memory(pytestconfig):
    output = run_example(pytestconfig.rootpath, "late_joiner_distilgpt2.py")
    assert "loaded 983 MB" in output and "bit-identical: yes" in output
    assert 0.9 < float(re.search(r"([\d.]+) times the state", output)[1]) <= 1.25
