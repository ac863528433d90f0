import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ddp_and_fsdp_jobs_are_followed_kept_pulled_and_rejoined(tmp_path, pytestconfig):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "tests.export.ranks_script", tmp_path),
    ]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True, timeout=150
    )
    assert job.returncode == 0, job.stderr
