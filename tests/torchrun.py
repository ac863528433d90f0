"""Runs a script of the tests as a torchrun job on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist


def job_command(module, *arguments, ranks=2):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", module, *arguments),
    ]


def run_job(module, *arguments):
    """Fails unless both ranks succeed. Returns their standard error."""
    command = job_command(module, *arguments)
    root, env = Path(__file__).parents[1], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=150)
    assert job.returncode == 0, job.stderr
    return job.stderr


def exit_rank():
    """Ends a rank that has succeeded, without the interpreter's shutdown.

    After FSDP2, gloo's threads outlive `destroy_process_group()`. One that is late in freeing the
    tensors of the last collective asks for the GIL during the shutdown, which aborts the process.
    """
    dist.destroy_process_group()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
