"""Donors and joiners on real sockets, and what the operating system says that they hold."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zswarm
from tests.runtime.state_transfer.throttle import Throttle

MIB = 2**20
ELEMENTS = 2 * MIB
SIZE = 4 * ELEMENTS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def weights(seed=1, elements=ELEMENTS):
    return torch.randn(elements, generator=torch.Generator().manual_seed(seed))


def segments(pid="self"):
    """The bytes in each piece of shared memory that a process has open."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = link.stat()
            named = os.readlink(link).startswith("/memfd:zswarm")
            if named and link.stat().st_ino == status.st_ino:  # or the number was reused meanwhile
                found[status.st_ino] = status.st_blocks * 512
    return list(found.values())


class Peer:
    def __init__(self, swarm, averager, tensors):
        self.swarm, self.averager, self.tensors = swarm, averager, tensors
        self.id = swarm.peer_id
        self.load = averager.load_state_from_peers

    def count(self, name):
        return self.swarm.stats().get(f"state_{name}", 0)

    def holds(self, expected):
        return torch.equal(self.tensors[0], expected)


class Process:
    def __init__(self, options, link):
        self.link = link
        script = Path(__file__).with_name("peer_process.py")
        self.popen = subprocess.Popen(
            [sys.executable, script, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self.popen.pid

    def ready(self):
        self.id = self.popen.stdout.readline().strip()
        assert self.id, "the process did not start"
        return self

    def tell(self, command):
        print(command, file=self.popen.stdin, flush=True)
        assert self.popen.stdout.readline() == "done\n"

    def kill(self):
        self.popen.kill()
        self.popen.communicate()
        if self.link is not None:
            self.link.close()  # so that its address refuses connections, as the real one does


class Cluster:
    """One swarm, around a first peer that holds no state. Unless asked, all goes over TCP."""

    def __init__(self, stack):
        self.stack = stack
        self.options = {"shared_memory": False}
        self.hub = None

    def swarm(self, **options):
        options = self._options(options)
        return self.stack.enter_context(zswarm.Swarm(**options))

    def peer(self, tensors, *, averager=None, **options):
        swarm = self.swarm(**options)
        made = zswarm.Averager(swarm, tensors, **{"prefix": "run", **(averager or {})})
        return Peer(swarm, self.stack.enter_context(made), tensors)

    def donor(self, seed=1, **options):
        return self.peer([weights(seed)], **options)

    def joiner(self, elements=ELEMENTS, **options):
        """A client by default: a donor that could dial it might bypass its own throttle."""
        averager, options = {"allow_state_sharing": False}, {"client_mode": True, **options}
        return self.peer([torch.zeros(elements)], averager=averager, **options)

    def process(self, seed=1, elements=ELEMENTS, **options):
        link = options.get("behind")
        process = Process({"seed": seed, "elements": elements, **self._options(options)}, link)
        self.stack.callback(lambda: process.popen.returncode is None and process.kill())
        return process

    def throttle(self, **options):
        return self.stack.enter_context(contextlib.closing(Throttle(**options)))

    def _options(self, options):
        if self.hub is None:
            self.hub = self.stack.enter_context(zswarm.Swarm(name="hub", **self.options))
        if throttle := options.pop("behind", None):
            options |= throttle.swarm_options
        return {"initial_peers": self.hub.address, **self.options, **options}
