import contextlib
import os
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.waiting import until
from zswarm.cli.demo import command
from zswarm.cli.demo.processes import FinalModel
from zswarm.errors import ZswarmError


@contextlib.contextmanager
def running_demo(folder):
    """Yields the process, its first line and its first four peers."""
    command = [sys.executable, "-m", "zswarm", "demo", "--seconds", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        peers = []
        try:
            first = process.stdout.readline()
            until(lambda: len(psutil.Process(process.pid).children()) == 4)
            peers = psutil.Process(process.pid).children()
            yield process, first, peers
        finally:
            process.kill()
            for peer in filter(alive, peers):
                peer.kill()


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_the_demo_loses_a_peer_gains_one_and_ends_with_one_model(tmp_path):
    with running_demo(tmp_path) as (process, first, peers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(first.split()[-1], timeout=30) as page:
            assert b"zswarm" in page.read()
        output, errors = process.stdout.read(), process.stderr.read()
        assert process.wait() == 0, output + errors
        assert not any(map(alive, peers))
    for names in ("alder birch cedar elm", "birch cedar elm", "birch cedar elm fir"):
        assert f"  {names}\n" in output
    endings = re.findall(r"held-out loss (\S+)  SHA-256 of the weights (\w+)", output)
    assert len(endings) == 4 and len(set(endings)) == 1
    assert float(endings[0][0]) < 3.5  # guessing gives 4.85
    assert "All 4 peers hold the same" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_an_interrupted_demo_leaves_no_process(tmp_path, number):
    with running_demo(tmp_path) as (process, _, peers):
        os.killpg(process.pid, number)  # as a terminal does
        assert process.wait(30) == 130
        assert not any(map(alive, peers))
        assert process.stderr.read() == ""


def test_the_peers_of_a_killed_demo_end_by_themselves(tmp_path):
    with running_demo(tmp_path) as (process, _, peers):
        process.kill()
        until(lambda: not any(map(alive, peers)))


def test_a_peer_that_dies_unasked_fails_the_demo(tmp_path):
    with running_demo(tmp_path) as (process, _, peers):
        peers[0].kill()
        assert process.wait(30) == 1
        assert "ended by itself" in process.stderr.read()
        assert not any(map(alive, peers))


def test_different_models_fail_the_demo():
    class Diverged:
        def finish(self):
            return {name: FinalModel(9, name, 1, 2.0, "") for name in ("birch", "fir")}

    with pytest.raises(ZswarmError, match="different models"):
        command._compare_models(Diverged())
