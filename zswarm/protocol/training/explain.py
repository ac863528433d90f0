"""Puts into words why a step has no round, for errors, warnings and the dashboard."""

from __future__ import annotations

from zswarm.errors import NoGroupError
from zswarm.protocol.training import roster
from zswarm.protocol.training.deadline import Deadline
from zswarm.protocol.training.run_state import RunState
from zswarm.wire.training import History, PeerProgress, Phase

_MAX_ROWS = 20


def no_group_error(run: RunState, deadline: Deadline, why: str) -> NoGroupError:
    return NoGroupError(
        f"no group for '{run.settings.run_id}' after {run.now - deadline.began:.0f} s: {why}\n"
        "Nothing is lost, and step() may be called again. Start more peers, lower "
        "min_group_size, or raise timeout."
    )


def explain_quorum(run: RunState) -> str:
    """Why the run has fewer contributors than this peer's min_group_size, peer by peer."""
    rows = [(f"{run.label(run.me)} (this peer)", "ready")]
    for name in sorted(name for name in run.live if name != run.me)[: _MAX_ROWS - 1]:
        rows.append((run.label(name), _describe(run, name)))
    width = max(len(label) for label, _ in rows)
    ready = len(roster.trainers(run.others)) + 1
    headline = f"{run.settings.min_group_size} peers needed, {ready} ready."
    return "\n".join([headline, *(f"  {label:<{width}}  {why}" for label, why in rows)])


def explain_cut_off(run: RunState) -> str:
    return (
        f"the link between this peer and {run.labels(run.cut_off_from)} is broken, so this peer "
        "stays out of rounds until it works again"
    )


def explain_left_out(run: RunState, peer: PeerProgress) -> str:
    """Of a peer that is stuck or cut off."""
    if peer.phase is Phase.STUCK:
        return "its trainer is stuck inside step(), most likely in the wrapped optimizer"
    return f"it cannot reach {run.labels(peer.unreachable) or 'all the others'}"


def explain_divergence(run: RunState, tip: History, diverged: dict[str, int], right: str) -> str:
    """`diverged` has, for each peer whose weights are wrong, the tensor that differs most."""
    labels = run.settings.probe_labels[run.rule.fragment(tip)]
    tensors = sorted({labels[index] for index in diverged.values() if index < len(labels)})
    who = run.labels(diverged) + " (this peer)" * (run.me in diverged)
    return (
        f"'{run.settings.run_id}': at step {tip.step} the weights of {who} differ from those of "
        f"{run.label(right)} far beyond rounding, most in {' and '.join(tensors) or 'one tensor'}. "
        "They are replaced by the run's state. Look for code that changes weights or optimizer "
        "state on some peers only. If there is none, please report this."
    )


def _describe(run: RunState, name: str) -> str:
    peer = run.others.get(name) or run.unavailable.get(name)
    if name in run.mismatched:
        return "has another model or other settings"
    if peer is None:
        return "alive, but not in this run"
    if peer.phase in (Phase.STUCK, Phase.CUT_OFF):
        return f"left out: {explain_left_out(run, peer)}"
    if name in run.unavailable:
        return "alive, but this peer cannot reach it"
    if peer.phase is Phase.CATCHING_UP:
        return "is still loading the state"
    if peer.phase is Phase.KEEPING:
        return "only keeps the run's state"
    if peer.phase is Phase.ABSENT:
        return "has fallen behind, and has not called step() since"
    if peer.min_group_size > run.settings.min_group_size:
        return f"ready, but its min_group_size is {peer.min_group_size}"
    return "ready"
