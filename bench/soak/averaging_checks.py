"""Compares what the averagers report with each other, and with the faults that they suffered."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from bench.soak.checks import Checks, Event, Fault


class AveragingChecks(Checks):
    def __init__(self) -> None:
        super().__init__()
        self.commits: list[Event] = []
        self._failures: list[Event] = []
        self._ids: dict[str, str] = {}
        self._latest: dict[str, float] = defaultdict(float)  # when its last reported step began
        self._rounds: dict[str, dict[str, Event]] = defaultdict(dict)

    def add(self, event: Event) -> None:
        kind, peer = event["kind"], event["peer"]
        self._latest[peer] = event.get("began", self._latest[peer])
        if kind == "joined":
            self._ids[peer] = event["id"]
        elif kind == "failed":
            self._failures.append(event)
            if event["wrong"]:
                self.violations.append(f"a failed step of {peer} changed {event['wrong']}")
        else:
            self._add_commit(peer, event)

    def _add_commit(self, peer: str, event: Event) -> None:
        where, reports = f"round {event['round']}", self._rounds[event["round"]]
        if event["wrong"]:
            self.violations.append(f"{where} left wrong values in {event['wrong']} of {peer}")
        if [self._ids[peer], *event["own"]] not in event["members"]:
            self.violations.append(f"{where} does not list what {peer} passed")
        for other, theirs in reports.items():
            if any(event[field] != theirs[field] for field in ("members", "contributors")):
                self.violations.append(f"{peer} and {other} report {where} differently")
            if len({event["digest"], theirs["digest"]} - {None}) > 1:
                self.violations.append(f"{peer} and {other} hold different bytes after {where}")
        reports[peer] = event
        self.commits.append(event)

    def close(self, until: float) -> None:
        """Judge the rounds that ended before `until`. Their members have had time to report."""
        names = {peer_id: name for name, peer_id in self._ids.items()}
        for round_id, reports in self._rounds.items():
            for peer, event in reports.items():
                if event["ended"] > until or self._disturbed(peer, event):
                    continue
                for other in (names.get(member[0], member[0]) for member in event["members"]):
                    if other not in reports and not self._disturbed(other, event):
                        self.violations.append(f"{peer} committed {round_id}, and {other} did not")
        self.check_for_leaks()
        if not self.commits:
            self.violations.append("no round was committed")

    def _disturbed(self, peer: str, step: Event) -> bool:
        """Whether it was frozen during this step, or killed before it could report another."""
        faults = [fault for fault in self.faults if fault.peer == peer]
        if any(fault.kind == "kill" for fault in faults) and self._latest[peer] <= step["ended"]:
            return True
        return any(
            fault.kind == "freeze" and fault.at <= step["ended"] and step["began"] <= fault.until
            for fault in faults
        )

    def figures(self) -> dict[str, Any]:
        retried = [event for event in self.commits if event["setbacks"]]
        calm = [e["ended"] - e["began"] for e in self.commits if not self._disturbed(e["peer"], e)]
        return {
            "faults that broke a round": sum(
                any(_broke(fault, event) for event in retried) for fault in self.faults
            ),
            "rounds": len(self._rounds),
            "steps committed": len(self.commits),
            "steps that needed a retry": len(retried),
            "steps failed by a timeout set to race the round": sum(
                event["hasty"] for event in self._failures
            ),
            "other failed steps": dict(
                Counter(e["error"].partition(":")[0] for e in self._failures if not e["hasty"])
            ),
            "longest step of an undisturbed peer, seconds": round(max(calm, default=0), 2),
        }

    def details(self) -> dict[str, Any]:
        return super().details() | {"failures": [e for e in self._failures if not e["hasty"]]}


def _broke(fault: Fault, step: Event) -> bool:
    return step["began"] <= fault.at <= step["ended"] and any(
        text.startswith(f"{fault.peer} ") and "ran out of time" not in text
        for text in step["setbacks"]
    )
