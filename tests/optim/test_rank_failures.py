"""Whatever befalls one rank of a job, the other neither hangs nor parts from it."""

import json
import os
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_rank_that_closes_fails_or_dies_gives_the_other_an_error(stack, tmp_path):
    def start(rank):
        module = "tests.optim.rank_failures_script"
        command = [sys.executable, "-m", module, str(rank), str(tmp_path / "rendezvous")]
        env = {**os.environ, **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
        root = pathlib.Path(__file__).parents[2]
        process = stack.enter_context(
            subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        return process

    first, second = (
        list(map(json.loads, rank.communicate(timeout=150)[0].splitlines()))
        for rank in [start(0), start(1)]
    )
    assert second == ["RemoteError", ["MemoryError", -1.0]]
    assert first[:2] == ["ZswarmError", ["RemoteError", -1.0]]
    assert first[2] is not None
