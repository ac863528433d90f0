"""What the tests of the commands and of the dashboard share."""

import contextlib
import subprocess
import sys
import threading

from tests.waiting import until
from zswarm.runtime.rpc import REPORT_TOPIC, RpcService

ZSWARM = [sys.executable, "-m", "zswarm"]
MARKUP = '<img src=x onerror="document.title=1"><script>window.ran=1</script>'


@contextlib.contextmanager
def running(*arguments, program=ZSWARM, **options):
    process = subprocess.Popen(
        [*program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def answer_reports(swarm, handler):
    swarm.engine.service(RpcService).handlers[REPORT_TOPIC] = lambda sender, value: handler()


@contextlib.contextmanager
def mute(swarm):
    """The peer stays a member, and gives no report."""
    released = threading.Event()
    answer_reports(swarm, lambda: released.wait(60))
    try:
        yield
    finally:
        released.set()


def training_record(peer, **fields):
    return {
        "run_id": "run",
        "peer": peer,
        "kind": "optimizer",
        "step": 3,
        "samples": 16,
        "target": 128,
        "samples_per_second": 100.0,
        "state": "training",
        "batch_speed": fields.get("samples_per_second", 100.0),
        "waiting": "",
        "waited": 5.0,
        "metrics": {"loss": 1.0},
        "history": [[1, 4.0], [2, 2.0], [3, 1.0]],
        **fields,
    }


def publish(swarm, **fields):
    """Say what an optimizer on this peer would."""
    record = training_record(swarm.peer_id, **fields)
    swarm.store("zswarm/training", record, ttl=600, subkey=f"{swarm.peer_id}/{record['run_id']}")


def await_records(swarm, count):
    until(lambda: len(swarm.get("zswarm/training") or ()) == count)
