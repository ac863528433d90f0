"""Words the warnings for weights, steps and checkpoints that a download replaces."""

from __future__ import annotations

from zswarm.protocol.training.run_state import RunState
from zswarm.text import printable
from zswarm.wire.training import PREFERRED, History

_REFUSE = "Pass allow_foreign_checkpoints=False to keep that from happening to a run."


def describe_source(history: History) -> str:
    if history.source:
        return f"a checkpoint of the run '{printable(history.source)}'"
    return "a checkpoint or a run that began elsewhere"


def explain_replacement(run: RunState, own: History, new: History, donors: str) -> str | None:
    """Why step() has replaced this peer's state. None if it only held its random first weights."""
    theirs = f"step {new.step} of {donors}"
    refused = run.is_refused(own)
    if run.loaded_by_script == "checkpoint" and refused:
        return (
            f"the checkpoint that this peer loaded (step {own.step}) is discarded for {theirs}: it "
            "is not of this run, which has allow_foreign_checkpoints=False. Use another run_id."
        )
    if run.loaded_by_script == "checkpoint":
        return (
            f"the checkpoint that this peer loaded (step {own.step}) is discarded, since the run "
            f"is ahead, at {theirs}. To roll a run back, load the checkpoint under a new run_id."
        )
    if run.loaded_by_script == "weights":
        return (
            f"the weights or the optimizer state that the script loaded are discarded for "
            f"{theirs}. To train on from them, use a new run_id."
        )
    if own.rounds == 0:
        if new.source:
            return f"this peer's first weights are replaced by {describe_source(new)}, at {theirs}."
        if new.merit == PREFERRED:
            return f"this peer's first weights are replaced by those that {donors} has loaded."
        return None
    if own.origin != new.origin:
        return (
            f"this peer's model at step {own.step} is replaced by another that has more samples: "
            f"{describe_source(new)}, at {theirs}. {_REFUSE}"
            if not refused
            else f"this peer's model at step {own.step} began apart from the run, which has "
            f"allow_foreign_checkpoints=False, and is replaced by {theirs}."
        )
    if new.rounds <= own.rounds:
        change = f"goes back from {own.step} to" if new.step < own.step else "stays at"
        return (
            f"local_epoch {change} {new.step}, and this peer's model is replaced by that of "
            f"{donors}. The two have parted, as in a partition, and the one with more samples wins."
        )
    return f"this peer has missed rounds, so its model at step {own.step} is replaced by {theirs}."


def explain_takeover(run: RunState, replaced: list[str]) -> str:
    """On the peer whose checkpoint the others are about to adopt."""
    own, step = run.model.history, max(run.others[name].tip.step for name in replaced)
    return (
        f"this peer has loaded {describe_source(own)}, at step {own.step}. It has more samples "
        f"than the run, so it replaces the model of {run.labels(replaced)} at step {step}. "
        + _REFUSE
    )
