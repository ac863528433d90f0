import sys

import pytest

from tests.torchrun import run_job


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ddp_and_fsdp_jobs_are_followed_kept_pulled_and_rejoined(tmp_path):
    run_job("tests.export.ranks_script", tmp_path)
