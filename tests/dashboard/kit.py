"""A node with a dashboard, and real trainers in processes of their own."""

import json
import signal
import urllib.request
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

import zswarm
from bench.monitoring.trainer import BATCH
from bench.processes import call_all
from tests.cli.kit import running
from tests.waiting import until
from zswarm.dashboard import serve

NEVER = 1000.0  # a `peer_timeout` that does not pass
BRIEF = 1.5  # one after which a peer is idle, and after six times which a run is stalled


class Watched:
    """With `flags`, the node is a process of `zswarm node`. `swarm` is for all `Swarm`s."""

    def __init__(self, launcher, stack, flags=None, **swarm):
        self._launcher, self._stack, self._swarm = launcher, stack, {"peer_timeout": NEVER, **swarm}
        if flags is None:
            self.node = stack.enter_context(zswarm.Swarm(role="node", name="hub", **self._swarm))
            self.address, self.url = self.node.address, stack.enter_context(serve(self.node))
        else:
            self._flags = ["--name=hub", f"--peer-timeout={self._swarm['peer_timeout']}", *flags]
            self._start_node("--dashboard=0")

    def _start_node(self, *flags):
        self.node = self._stack.enter_context(running("node", *map(str, self._flags), *flags))
        self.address = self.node.stdout.readline().strip()
        self.url = next(line for line in self.node.stdout if "Dashboard" in line).split()[1]

    def stop_node(self, number=signal.SIGTERM):
        """Returns its log."""
        self.node.send_signal(number)
        return self.node.communicate()[1]

    def start_node_again(self):
        self._start_node(f"--listen={self.address}", f"--dashboard={urlsplit(self.url).port}")

    def join(self, name, **swarm):
        swarm = {"initial_peers": self.address, "name": name, **self._swarm, **swarm}
        worker = self._launcher.spawn("bench.monitoring.trainer:Trainer", **swarm)
        self._stack.callback(worker.kill)
        return worker

    def open(self, *names, habits=None, **options):
        """Trainers with optimizers, which have yet to start."""
        workers = [self.join(name) for name in names]
        if "sync_every" not in options:
            options.setdefault("target_batch_size", 12 * BATCH)
        call_all(workers, "behave", **(habits or {}))
        call_all(workers, "open", **{"run_id": "run", **options})
        return workers

    def train(self, *names, **options):
        """Returns once the dashboard shows that each has taken some steps."""
        call_all(workers := self.open(*names, **options), "start")
        self.wait(
            lambda s: (
                sum(p["name"] in names and (p["step"] or 0) > 2 for p in s["peers"]) == len(names)
            )
        )
        return workers

    def get(self, route):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url + route, timeout=30) as response:
            return response.read().decode()

    def status(self):
        return json.loads(self.get("status.json"))

    def wait(self, condition):
        """The first status that meets the condition."""
        seen = []

        def look():
            seen[:] = [self.status()]
            return condition(seen[0])

        try:
            until(look, 90, every=0.2)
        except AssertionError as error:
            runs = [(run["life"], run["summary"]) for run in seen[0]["runs"]]
            raise AssertionError(f"last seen: {runs}, {seen[0]['findings']}") from error
        return seen[0]

    def run(self, life, run_id="run"):
        """Waits until the run has this life."""

        def find(status):
            runs = (run for run in status["runs"] if run["id"] == run_id and not run["stale"])
            return next((run for run in runs if run["life"] == life), None)

        return find(self.wait(find))

    def finding(self, kind, text=""):
        def find(status):
            alike = (finding for finding in status["findings"] if finding["kind"] == kind)
            return next((finding for finding in alike if text in finding["cause"]), None)

        return find(self.wait(find))

    def metrics(self):
        """By name and then the labels' values, in the order of their names and without `peer`."""
        return {
            (
                sample.name,
                *(v for k, v in sorted(sample.labels.items()) if k != "peer"),
            ): sample.value
            for family in text_string_to_metric_families(self.get("metrics"))
            for sample in family.samples
        }


def row(status, name):
    return next((peer for peer in status["peers"] if peer["name"] == name), {})
