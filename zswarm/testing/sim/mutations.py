"""Known bugs that can be put back on purpose, to show that the simulator catches them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from unittest import mock

from zswarm.protocol.matchmaking import host_ranking
from zswarm.protocol.round.commit import Commit
from zswarm.protocol.round.member import Round
from zswarm.protocol.step_events import StartStep
from zswarm.protocol.steps import Steps
from zswarm.protocol.view import View
from zswarm.wire.rounds import Ready


@contextlib.contextmanager
def _equal_time_tie() -> Iterator[None]:
    """A peer turns down a host that called step() at the very same time, as it is no better."""
    called: dict[str, float] = {}
    on_start, choose_host = Steps._on_start, host_ranking.choose_host

    def noting_time(self: Steps, call: StartStep) -> None:
        called[self.ctx.me] = self.ctx.real
        on_start(self, call)

    def tied(
        view: View, prefix: str, among: Sequence[str] | None, silent_hosts: Collection[str]
    ) -> str:
        host = choose_host(view, prefix, among, silent_hosts)
        return view.me.id if called.get(host) == called[view.me.id] else host

    with (
        mock.patch.object(Steps, "_on_start", noting_time),
        mock.patch.object(host_ranking, "choose_host", tied),
    ):
        yield


@contextlib.contextmanager
def _early_commit() -> Iterator[None]:
    """The leader calls the commit once it holds the result itself, and members obey."""
    on_ready = Round._on_ready

    def obey(self: Round, rank: int, message: Ready) -> None:
        self.held = True
        on_ready(self, rank, message)

    with (
        mock.patch.object(Round, "everyone_holds", lambda self: self.held),
        mock.patch.object(Round, "_on_ready", obey),
    ):
        yield


@contextlib.contextmanager
def _no_fencing() -> Iterator[None]:
    """An abort counts even if it comes from a member that was dropped."""
    with mock.patch.object(Commit, "heeds_abort", lambda self, rank: True):
        yield


MUTATIONS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "equal-time-tie": _equal_time_tie,
    "early-commit": _early_commit,
    "no-fencing": _no_fencing,
}
