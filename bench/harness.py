"""The list of scenarios, and what one run gives them: its options, workers and hosts."""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import mpi, netlab
from bench.processes import Launcher, Worker
from bench.results import Table

SYSTEMS = ("zswarm", "gloo", "mpi", "hivemind")
OURS = ("zswarm", "baseline")  # whose failure ends a scenario; a rival's is a line in its table
Scenario = Callable[["Run"], Iterator[Table]]
SCENARIOS: dict[str, Scenario] = {}

_IMPORTS = ("bench.peers", "torch.distributed")


class Unavailable(Exception):
    """This machine cannot run the scenario."""


def scenario(function: Scenario) -> Scenario:
    """Register a generator of tables under its name. Its docstring is its line in --help."""
    SCENARIOS[function.__name__.replace("_", "-")] = function
    return function


def find_hivemind() -> str | None:
    """The Python that has hivemind. Its daemon is only ever run inside a namespace."""
    default = Path(__file__).parent.parent / ".venv-hivemind"
    python = os.environ.get("ZSWARM_BENCH_HIVEMIND_PYTHON")
    if not python and (default / "installed").exists():
        python = str(default / "bin" / "python")
    return os.path.abspath(python) if python and netlab.available() else None


@dataclass
class Run:
    """A scenario states its defaults, and the command line may override them."""

    chosen_systems: Sequence[str] = ()
    chosen_peers: Sequence[int] = ()
    chosen_rounds: int | None = None
    chosen_floats: int | None = None
    baseline: Path | None = None  # another checkout, whose zswarm is the system "baseline"
    device: str = "cpu"
    congestion_control: str = "cubic"
    profile_folder: Path | None = None
    py_spy_options: str = ""
    secret: str = field(default_factory=secrets.token_urlsafe, repr=False)
    _launchers: dict[tuple[object, ...], Launcher] = field(default_factory=dict)
    _profiles: int = 0

    def systems(self, *default: str, on_request: Sequence[str] = ()) -> list[str]:
        wanted = self.chosen_systems or default
        usable = [system for system in (*default, *on_request) if system in wanted]
        installed = {"hivemind": find_hivemind(), "mpi": mpi.available()}
        return [system for system in usable if installed.get(system, True)]

    def turns(self, system: str) -> list[str]:
        """Beside a baseline zswarm goes first and last, so that a drift in speed hits both."""
        if system == "zswarm" and self.baseline is not None:
            return ["zswarm", "baseline", "baseline", "zswarm"]
        return [system]

    def peers(self, *default: int) -> Sequence[int]:
        return self.chosen_peers or default

    def rounds(self, default: int) -> int:
        return self.chosen_rounds or default

    def floats(self, default: int) -> int:
        return self.chosen_floats or default

    def lab(self, allow_bbr: bool = True) -> netlab.Lab:
        if not netlab.available():
            raise Unavailable("it needs root and iproute2 to make network namespaces")
        return netlab.Lab(self.congestion_control, locked=not allow_bbr)

    @contextlib.contextmanager
    def loopback(self) -> Iterator[netlab.Host | None]:
        """A loopback interface that nobody else uses. Without root, None: the machine's own."""
        if netlab.available():
            with self.lab() as lab:
                yield lab.island()
        else:
            yield None

    def spawn(
        self,
        system: str,
        actor: str,
        host: netlab.Host | None,
        /,
        preload: Sequence[str] = (),
        **arguments: Any,
    ) -> Worker:
        """Start `actor`, a "module:Class", in the environment that has `system`.

        The modules in `preload` are imported once for all workers, and not by each.
        """
        python = sys.executable
        imports = (*_IMPORTS, "zswarm.averager", "zswarm.swarm", *preload)
        if system == "hivemind":
            if host is None or (found := find_hivemind()) is None:
                raise Unavailable("hivemind needs its own environment and a network namespace")
            python, imports = found, (*_IMPORTS, "hivemind")
        checkout = self.baseline if system == "baseline" else None
        if (key := (python, imports, checkout)) not in self._launchers:
            self._launchers[key] = Launcher(python, imports, checkout)
        return self._launchers[key].spawn(actor, host, **arguments)

    @contextlib.contextmanager
    def profiling(self, worker: Worker) -> Iterator[None]:
        """With --profile, have py-spy sample all threads of this worker meanwhile."""
        if self.profile_folder is None:
            yield
            return
        self._profiles += 1
        self.profile_folder.mkdir(parents=True, exist_ok=True)
        output = self.profile_folder / f"{self._profiles}-{worker.actor.split(':')[1]}.txt"
        beside_python = Path(sys.executable).with_name("py-spy")
        command = [str(beside_python) if beside_python.exists() else "py-spy", "record"]
        command += ["--pid", str(worker.process.pid), "--output", str(output), "--format", "raw"]
        command += ["--threads", *shlex.split(self.py_spy_options)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
            assert spy.stdout is not None
            spy.stdout.readline()  # it has attached
            try:
                yield
            finally:
                spy.send_signal(signal.SIGINT)
                spy.communicate()
        print(f"Stacks and their sample counts: {output}", file=sys.stderr)

    def close(self) -> None:
        for launcher in self._launchers.values():
            launcher.close()
