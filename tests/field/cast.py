"""Starts actors, and judges what they report."""

import torch

from tests.averaging import FOREVER, PATIENCE, mean_of, values
from zswarm import RoundResult


class Process:
    def __init__(self, worker, seed):
        self.worker, self.seed = worker, seed
        self.id, self.address = self.call("card")

    def call(self, method, **arguments):
        self.worker.begin(method, **arguments)
        return self.finish()

    def finish(self):
        return self.worker.finish(2 * PATIENCE)

    def swarm(self, name, *arguments):
        return self.call("call_swarm", name=name, arguments=arguments)

    def knows(self):
        return {info.peer_id for info in self.swarm("peers")}


class Cast:
    """No timeout passes unless a test asks for it, so whatever happens was not waited out."""

    def __init__(self, launcher, stack):
        self._launcher, self._stack = launcher, stack
        self.processes = []

    def add(self, host=None, averager=None, **options):
        seed, first = len(self.processes) + 1, self.processes[:1]
        options = {
            "initial_peers": [process.address for process in first],
            "name": f"peer-{seed}",
            "peer_timeout": FOREVER,
            **options,
        }
        worker = self._launcher.spawn(
            "tests.field.actor:Actor", host, seed=seed, averager=averager or {}, **options
        )
        self._stack.callback(worker.kill)
        self.processes.append(Process(worker, seed))
        return self.processes[-1]

    def gather(self, count, **options):
        """In the order of rank: the first leads the rounds."""
        processes = [self.add(**options) for _ in range(count)]
        for process in processes:
            process.swarm("wait_for_peers", len(self.processes) - 1)
        return sorted(processes, key=lambda process: process.id)


def begin_steps(processes, **options):
    for process in processes:
        process.worker.begin("step", weight=process.seed, **options)


def check_report(process, report):
    """The tensor is the mean of the reported round, or untouched. Returns the outcome."""
    outcome, tensor = report[0], torch.from_numpy(report[1])
    if isinstance(outcome, RoundResult):
        torch.testing.assert_close(tensor, mean_of(outcome, len(tensor)), rtol=0, atol=1e-5)
    else:
        assert torch.equal(tensor, values(process.seed, len(tensor)))
    return outcome


def agreed_round(processes):
    """All of these end their steps with one round and the same bytes. Returns that round."""
    reports = [process.finish() for process in processes]
    for process, (outcome, tensor) in zip(processes, reports, strict=True):
        assert isinstance(outcome, RoundResult), outcome
        assert (outcome.round_id, outcome.peers) == (reports[0][0].round_id, reports[0][0].peers)
        assert tensor.tobytes() == reports[0][1].tobytes()
        assert process.id in outcome.peers
    return check_report(processes[0], reports[0])


def average(processes, **options):
    begin_steps(processes, **options)
    return agreed_round(processes)
