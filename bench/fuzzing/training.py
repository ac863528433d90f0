"""Targets for what optimizers say to each other: the decoders, and the machines that act on it."""

from __future__ import annotations

import random

from msgspec.structs import replace

from bench.fuzzing import Target
from zswarm.protocol.training import contributions, drift, round_metadata
from zswarm.protocol.training.data import ledger
from zswarm.protocol.training.step_due import GlobalBatch
from zswarm.protocol.training.tasks import Update
from zswarm.testing.sim.training.loader_script import LoaderScript
from zswarm.testing.sim.training.script import SimScript
from zswarm.testing.sim.training.world import TrainingWorld
from zswarm.wire import training
from zswarm.wire.training import (
    Contribution,
    DataPlan,
    DataReport,
    History,
    Leases,
    PeerProgress,
    Phase,
    RoundMetadata,
)

_START = History("0" * 32)
_PLAN = DataPlan(40, 80)
_METADATA = RoundMetadata(
    4,
    b"\x01",
    {"betas": [(0.9, 0.99)]},
    7,
    {"a": 4.0},
    probe=drift.pack([(1.0, 2.0)]),
    diverged={"c": 0},
    max_steps=9,
    data=DataReport(_PLAN, (0, 4), (8, 12), 1, True),
    name="alice",
    credits={"alice": 3, "bob": 1},
    norm=1.5,
)


def _progress(data: bytes) -> bool:
    """A live peer publishes this record, and does nothing more. The run must not raise or spin."""
    claim = training.decode_progress(data)
    if claim is None:
        return False
    assert training.decode_progress(training.encode(claim)) == claim
    world = TrainingWorld(random.Random(0), GlobalBatch(8, drift_tolerance=1e-4))
    kind = LoaderScript if claim.leases else SimScript
    honest, other, liar = (
        world.spawn(0.3, 4, kind, timeout=1.0, max_group_size=2) for _ in range(3)
    )
    honest.plan = other.plan = liar.plan = _PLAN
    world.clock.run(1.0)
    liar.driver.close()
    claim = replace(claim, config="c")
    if claim.tip.head == _START.head:  # so that mutations of the seeds stay on the run's history
        claim = replace(claim, tip=honest.driver.coordinator.run.tip)
    world.net.publish(liar.driver, claim)
    world.clock.run(3.0)
    assert honest in world.live and other in world.live
    return True


def _progress_seeds() -> list[bytes]:
    own = PeerProgress("c", "", Phase.TRAINING, _START, _START.head, samples=4, batch=4, pace=0.3)
    own = replace(own, shards=("a",), unreachable=("a",))
    leases = Leases(_PLAN, (60, 64), (50, 54), (40, 44), (0, 4, 30, 34))
    seeds = [replace(own, phase=phase) for phase in Phase] + [replace(own, leases=leases)]
    return list(map(training.encode, seeds))


def _metadata(data: bytes) -> bool:
    """Whatever one member sends, the others must derive a history from it that they can publish."""
    theirs = training.decode_metadata(data)
    parts = {"a": _METADATA, "b": theirs}
    round_metadata.counts_twice(parts)
    if ledger.clash(None, round_metadata.data_reports(parts)):
        parts["b"] = replace(theirs, data=None)  # the round would be void
    weights = {"a": 4.0, "b": float(theirs.samples)}
    merged = round_metadata.merge(parts, weights)
    merged = drift.compare(merged, parts, 1e-4)
    assert training.decode_metadata(training.encode(merged)).samples == merged.samples
    tip = GlobalBatch(8, drift_tolerance=1e-4).extend(_START, merged)
    progress = PeerProgress("c", "", Phase.TRAINING, tip, tip.head)
    assert training.decode_progress(training.encode(progress)) == progress
    for credits in (
        contributions.of_members(parts, weights, lambda peer: ""),
        contributions.of_delegates(parts, weights),
        theirs.credits,  # as handed down from the last stage
    ):
        update = Update(_START, tip, replace(merged, credits=credits), None, False)
        after = contributions.credited(_START, update)
        assert _contributions(training.encode_contributions(after))
    return theirs != RoundMetadata()


def _contributions(data: bytes) -> bool:
    history = training.decode_contributions(data)
    if history is not None:
        assert history.unattributed >= 0
        again = training.decode_contributions(training.encode_contributions(history))
        assert again == replace(history, ledger=None)
    return history is not None


def _contributions_seeds() -> list[bytes]:
    table = Contribution("alice", 8, 2), Contribution("bob", 3, 1)
    return [training.encode_contributions(History("0" * 32, 2, 2, 12, contributions=table))]


def _configs(data: bytes) -> bool:
    theirs = training.decode_config(data)
    assert (training.config_difference([[("a", "1")], [("b", "2")]], theirs) or "").isprintable()
    return bool(theirs)


PROGRESS = Target(_progress, _progress_seeds)
METADATA = Target(_metadata, lambda: [training.encode(_METADATA)])
CONTRIBUTIONS = Target(_contributions, _contributions_seeds)
CONFIGS = Target(_configs, lambda: [training.encode([[("a", "1")], [("b", "3")]])])
