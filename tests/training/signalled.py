"""A script that gets real signals at seeded random moments, and checks its model after each.

Every gradient is 1 and so is the rate, so each count of steps says what the weights must be.
"""

import contextlib
import faulthandler
import io
import logging
import os
import random
import signal
import subprocess
import sys
import time

import torch

from zswarm import DiLoCo, Optimizer, Swarm, ZswarmError

_STUCK = 20.0  # seconds after which the process prints its threads' stacks and exits
_LATEST = 0.02  # a signal comes within this time, which is several steps

# From another process, since a thread could send only at the moments when it gets the GIL.
_SENDER = """
import os, sys, time
for line in sys.stdin:
    number, delay = line.split()
    time.sleep(float(delay))
    os.kill(os.getppid(), int(number))
"""


def check(state):
    """Raise unless all parts of this checkpoint are of one moment."""
    ours = state["zswarm"]
    epoch, samples = ours["history"]["step"], ours["history"]["samples"]
    steps = epoch
    if ours["kind"] == "diloco":  # alone, with batches of one sample
        _require(ours["outer"]["anchor"].values(), -samples, f"the anchor of {samples} samples")
        steps = samples + ours["outer"]["steps"]
    _require(ours["parameters"].values(), -steps, f"a weight after {steps} steps")
    taken = {entry["steps"] for entry in state["state"].values()} or {0}
    assert taken == {steps}, f"the wrapped optimizer has taken {taken} of {steps} steps"


def _require(tensors, value, what):
    found = {round(number, 2) for tensor in tensors for number in tensor.tolist()}
    assert found == {value}, f"{what} is {found}"


class CountingSGD(torch.optim.Optimizer):
    """Changes its tensors and their state one after the other, as torch's optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["steps"] = self.state[parameter].get("steps", 0) + 1
            parameter.sub_(parameter.grad)


class Signalled:
    def __init__(self, seed, **options):
        self._rng = random.Random(seed)
        self.swarm = Swarm(**options)
        logging.getLogger("zswarm.optim").setLevel(logging.ERROR)  # the gradients are identical

    def card(self):
        return self.swarm.peer_id, self.swarm.address

    def open(self, method):
        self._method = method
        self._weights = [torch.nn.Parameter(torch.zeros(2)) for _ in range(6)]
        inner, common = CountingSGD(self._weights), {"run_id": "ones", "batch_size_per_step": 1}
        if method == "Optimizer":
            self.opt = Optimizer(self.swarm, inner, target_batch_size=2, **common)
        else:
            outer = {"outer_lr": 1, "outer_momentum": 0}
            self.opt = DiLoCo(self.swarm, inner, sync_every=2, **outer, **common)

    def _step(self):
        for weight in self._weights:
            weight.grad = torch.ones(2)
        self.opt.step()

    def _take_a_global_step(self):
        goal = self.opt.local_epoch + 1
        while self.opt.local_epoch < goal:
            self._step()

    def _check_now(self):
        state = self.opt.state_dict()
        check(state)
        assert self.opt.local_epoch == state["zswarm"]["history"]["step"]
        assert all(map(torch.equal, self._weights, state["zswarm"]["parameters"].values()))

    def keep_company(self):
        while True:
            self._step()
            self._check_now()
            time.sleep(0.001)

    def _tries(self, count, number):
        """Yields, `count` times, the function that orders one signal."""
        command = [sys.executable, "-IS", "-c", _SENDER]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as sender:
            for _ in range(count):
                faulthandler.dump_traceback_later(_STUCK, exit=True)
                order = f"{number:d} {self._rng.uniform(0, _LATEST)}\n".encode()
                yield lambda order=order: os.write(sender.stdin.fileno(), order)
        faulthandler.cancel_dump_traceback_later()

    def close_in_a_handler(self, tries):
        """SIGTERM makes the script leave the run and save. Returns how often it did."""
        saved = []

        def leave(*_):
            self.opt.close()
            torch.save(self.opt.state_dict(), file := io.BytesIO())
            saved.append(file.getvalue())

        signal.signal(signal.SIGTERM, leave)
        for order_signal in self._tries(tries, signal.SIGTERM):
            self._take_a_global_step()
            handled = len(saved)
            order_signal()
            while len(saved) == handled:
                with contextlib.suppress(ZswarmError):  # it is closed
                    self._step()
            check(torch.load(io.BytesIO(saved[-1]), weights_only=True))
            self._check_now()
            self.open(self._method)
        return len(saved)

    def catch_ctrl_c(self, tries):
        """Returns how many were caught. Python itself drops one that lands in a finalizer."""
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        caught = 0
        for order_signal in self._tries(tries, signal.SIGINT):
            try:
                order_signal()
                deadline = time.monotonic() + _STUCK / 4
                while time.monotonic() < deadline:
                    self._step()
            except KeyboardInterrupt:
                caught += 1
            self._check_now()
            self._take_a_global_step()
            self._check_now()
        return caught
