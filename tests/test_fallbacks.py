"""Rounds, state transfer and training work without the facilities that only Linux has.

Each case takes them away in a new process, before zswarm looks. That exercises our fallbacks, and
says nothing of how another kernel or another build of ZeroMQ behaves.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every test takes the fallbacks")
@pytest.mark.parametrize("restrictions", ["none", "without_proc", "sandbox", "macos", "windows"])
def test_peers_average_load_state_and_train_under_restrictions(restrictions, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.imitated_system", restrictions],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1] == ("shared memory" if restrictions == "none" else "TCP")


def test_only_one_module_asks_which_system_it_is_on():
    question = re.compile(r"sys\.platform|os\.name|(has|get)attr\((os|mmap|signal|socket),|/proc/")
    sources = (ROOT / "zswarm").rglob("*.py")
    assert [path.name for path in sources if question.search(path.read_text())] == ["system.py"]
