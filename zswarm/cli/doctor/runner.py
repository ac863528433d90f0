"""Runs the checks of `zswarm doctor` side by side, so that their timeouts do not add up."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from zswarm import system
from zswarm.cli.doctor import checks
from zswarm.cli.doctor.checks import Check
from zswarm.cli.doctor.nat import check_nat
from zswarm.cli.exits import Exit
from zswarm.cli.options import JoinOptions
from zswarm.cli.status import recent_runs
from zswarm.dashboard.collector import OverviewCollector
from zswarm.diagnostics import initial_peer_id, resolve
from zswarm.errors import ConfigError
from zswarm.swarm import Swarm
from zswarm.wire.address import Address, parse_address

T = TypeVar("T")
_MOST_ADDRESSES = 32
_NAME_SECONDS = 3.0


def run_checks(
    join_options: JoinOptions, listen: str | None, announce: str | None, port_mapping: bool
) -> list[Check]:
    """Return the checks of each address in order, then those of this machine and of the swarm."""
    if len(join_options.peers) > _MOST_ADDRESSES:
        raise ConfigError(f"--peers: the doctor checks at most {_MOST_ADDRESSES} addresses at once")
    parse_address(listen, argument="--listen", listening=True)
    if announce:
        parse_address(announce, argument="--announce")
    with contextlib.ExitStack() as stack:
        runner = _CheckRunner(join_options, listen, announce, port_mapping, stack)
        by_address = [_start(lambda at=at: runner.check_address(at)) for at in join_options.peers]  # type: ignore[misc]
        found = [check for future in by_address for check in _checks_of(future)]
        return found + [check for part in runner.swarm_checks for check in _checks_of(part)]


def _checks_of(future: Future[list[Check]]) -> list[Check]:
    system.wait_in_slices(lambda most: bool(concurrent.futures.wait([future], most).done), None)
    return future.result()


class _CheckRunner:
    """What the threads of the addresses share. `stack` closes the swarms that they join."""

    def __init__(
        self,
        join_options: JoinOptions,
        listen: str | None,
        announce: str | None,
        port_mapping: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        self._join_options, self._listen, self._announce, self._stack = (
            join_options,
            listen,
            announce,
            stack,
        )
        self._port_mapping = port_mapping
        self._lock, self._link_measured = threading.Lock(), threading.Lock()
        self.swarm_checks: list[
            Future[list[Check]]
        ] = []  # begun by the first address that lets us in

    def check_address(self, address: Address) -> list[Check]:
        """Check name, port, secret, version and link in turn, up to the first failure."""
        try:
            ips = _start(lambda: resolve(address.host)).result(_NAME_SECONDS)
        except concurrent.futures.TimeoutError:
            ips = None
        found = [checks.check_name(address, ips)]
        if ips:
            found.append(checks.check_port(address, ips))
        if found[-1].verdict == "FAIL":
            return found
        join_options = dataclasses.replace(self._join_options, peers=(address,))
        admission, swarm = checks.check_join(join_options)
        found.append(admission)
        if swarm is None:
            return found
        peer = initial_peer_id(swarm, str(address))
        assert peer is not None
        with self._lock:
            self._stack.enter_context(swarm)
            if not self.swarm_checks:
                dial_back = _start(
                    lambda: [
                        checks.check_dial_back(
                            join_options, self._listen, self._announce, self._port_mapping
                        )
                    ]
                )
                self.swarm_checks = [
                    dial_back,
                    _start(lambda: check_nat(swarm)),
                    _start(lambda: _check_swarm(swarm)),
                ]
        subject = str(address)
        version = checks.check_version(subject, swarm, peer)
        if version.verdict == "FAIL":
            return [*found, version]
        # Only one link is measured, so the lock is never released. Several at once would share
        # this machine's bandwidth, and in turn they would take too long.
        if not self._link_measured.acquire(blocking=False):
            skipped = Check(subject, "bandwidth", "skip", "`zswarm bench` measures every link")
            return [*found, version, skipped]
        return [*found, version, *checks.check_link(subject, swarm, peer)]


def _check_swarm(swarm: Swarm) -> list[Check]:
    """Turn the dashboard's findings into checks."""
    subject = "the swarm"
    with OverviewCollector(swarm) as collector:
        overview = collector.overview()
    answered = sum(peer.answered is True for peer in overview.peers)
    count = f"{answered} of {len(overview.peers)} answered"
    found = [Check(subject, "peers", "ok" if answered == len(overview.peers) else "warn", count)]
    for run in recent_runs(overview):
        if not any(finding.cause.endswith(run.summary) for finding in overview.findings):
            well = run.life in ("training", "finished") and not run.stale
            detail = f"'{run.id}' is {'stale' if run.stale else run.life}. {run.summary}"
            found.append(Check(subject, "run", "ok" if well else "warn", detail))
    for finding in overview.findings:
        check = Check(subject, finding.kind, "warn", finding.cause, finding.remedy)
        if finding.severity == "problem":
            check = dataclasses.replace(check, verdict="FAIL", exit_code=Exit.FAILED)
        found.append(check)
    return found


def _start(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread, as neither a name look-up nor a join can be interrupted."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="zswarm-doctor", daemon=True).start()
    return future
