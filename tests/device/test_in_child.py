import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device builds on Linux")
def test_this_folder_passes_on_the_simulated_device():
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "-pno:cacheprovider", Path(__file__).parent],
        env={**os.environ, "ZSWARM_TEST_DEVICE": "sim"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
