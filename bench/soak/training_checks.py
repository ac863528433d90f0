"""Checks the trainers' reports: each history has one model, and the run does not stall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bench.soak.checks import Checks, Event


class TrainingChecks(Checks):
    """A peer reports a "model" whenever its history or its weights have changed.

    Attributes:
        advanced_at: When a peer last got further, in samples, than all live peers had been.
    """

    def __init__(self, longest_stall: float) -> None:
        super().__init__()
        self.advanced_at = 0.0
        self._allowed, self._longest = longest_stall, 0.0
        self._first: dict[str, Event] = {}  # the first report of each head
        self._latest: dict[str, Event] = {}  # by peer
        self._compared = 0

    def add(self, event: Event) -> None:
        if event["kind"] != "model":
            return
        first = self._first.setdefault(event["head"], event)
        self._compared += first is not event
        if (first["digest"], first["epoch"]) != (event["digest"], event["epoch"]):
            self.violations.append(
                f"{first['peer']} at step {first['epoch']} and {event['peer']} at step "
                f"{event['epoch']} hold different models under the history {event['head']}"
            )
        if event["samples"] > self._front():
            self.check_progress(event["at"])
            self.advanced_at = event["at"]
        self._latest[event["peer"]] = event

    def _front(self) -> int:
        """The most samples that a live peer's model has."""
        gone = {fault.peer for fault in self.faults if fault.kind in ("kill", "SIGTERM")}
        self._latest = {peer: event for peer, event in self._latest.items() if peer not in gone}
        return max((event["samples"] for event in self._latest.values()), default=0)

    def check_progress(self, now: float) -> None:
        """A stall is the time for which one peer has been healthy and at the front, in vain."""
        front = self._front()
        for peer, event in self._latest.items():
            if event["samples"] == front:
                ends = [fault.until for fault in self.faults if peer in (fault.peer, fault.other)]
                stall = now - max(self.advanced_at, event["at"], *ends)
                self._longest = max(self._longest, stall)
                if stall > self._allowed:
                    recent = ", ".join(f"{f.kind} of {f.peer}" for f in self.faults[-3:])
                    self.violations.append(
                        f"the run stood at step {event['epoch']} for {stall:.1f} s, though {peer} "
                        f"was healthy and up to date; the latest faults: {recent or 'none'}"
                    )
                    return

    def all_took_part(self, peers: Sequence[str], since: float) -> bool:
        """Whether these peers hold one history, whose latest step had samples from each."""
        latest = [self._latest.get(peer) for peer in peers]
        return all(
            event is not None
            and latest[0] is not None
            and event["head"] == latest[0]["head"]
            and event["at"] > since
            and event["contributors"] == len(peers)
            for event in latest
        )

    def figures(self) -> dict[str, Any]:
        return {
            "global steps": max((event["epoch"] for event in self._first.values()), default=0),
            "histories": len(self._first),
            "models compared with an earlier report": self._compared,
            "longest stall, seconds": round(self._longest, 2),
        }

    def details(self) -> dict[str, Any]:
        return super().details() | {
            "timeline": [(f.at, f.kind, f.peer, f.other) for f in self.faults]
        }
