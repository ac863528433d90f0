"""The checks of `zswarm doctor` on this machine's NAT, and on direct links through it."""

from __future__ import annotations

from zswarm.cli.doctor.checks import Check
from zswarm.diagnostics import NatReport, own_info, probe_nat, try_direct_link
from zswarm.swarm import Swarm

_SUBJECT = "this machine"
_KINDS = {
    "none": "none: the swarm sees this machine's own address",
    "port-preserving": "port-preserving, which lets direct links through",
    "port-changing": "it changes ports, so direct links may fail",
    "port-randomising": "port-randomising, which direct links seldom get through",
    "unknown": "unknown: no listener said what it sees",
}
_RELAYED = (
    "This machine can still train, through a relay. To spare the relay, forward a port or pass "
    "--port-mapping."
)


def check_nat(swarm: Swarm) -> list[Check]:
    """`swarm` is the doctor's own client. Within one machine there is nothing to check."""
    if not own_info(swarm).hole_punching:
        return []
    link = _check_direct_link(swarm)
    report = probe_nat(swarm)
    return [_describe(report, link_works=link.verdict == "ok"), link]


def _describe(report: NatReport, link_works: bool) -> Check:
    detail = _KINDS[report.kind]
    if report.kind not in ("none", "unknown"):
        detail += f"; {report.inner} is seen as {' and '.join(dict.fromkeys(report.seen))}"
    if link_works or report.kind in ("none", "port-preserving"):
        return Check(_SUBJECT, "NAT", "ok", detail)
    return Check(_SUBJECT, "NAT", "warn", detail, _RELAYED)


def _check_direct_link(swarm: Swarm) -> Check:
    name = "direct link"
    others = [info for info in swarm.peers() if info.hole_punching and info.role == "peer"]
    if not others:
        return Check(_SUBJECT, name, "skip", "the swarm has no other client to try one with")
    other = swarm.label(others[0].peer_id)
    if problem := try_direct_link(swarm, others[0].peer_id):
        remedy = f"The NAT at either end may be the cause. {_RELAYED}"
        return Check(_SUBJECT, name, "warn", f"none to {other}: {problem}", remedy)
    return Check(_SUBJECT, name, "ok", f"one to {other} works")
