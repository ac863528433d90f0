"""What peers say about a training run: their progress, their model's history, and round metadata.

The optimizers, the dashboard, the simulator and the fuzzer all read these definitions.

| type | travels as | limit |
|---|---|---|
| `PeerProgress` | one record for each peer, under `progress_key(run_id)` | `MAX_RECORD_BYTES` |
| `RoundMetadata` | the `gather` value of a round | `MAX_GATHER_BYTES` |
| `ConfigSections` | the reply to a request on `config_topic(run_id)` | `MAX_CONFIG_BYTES` |
| `TrainingStatus` | one record for each optimizer, under `STATUS_KEY` | `MAX_RECORD_BYTES` |
| `MismatchNote` | one record for each refused peer, under `MISMATCH_KEY` | `MAX_RECORD_BYTES` |
| `History` | with its contributions, under `contributions_key(run_id)` | `MAX_CONTRIBUTORS` |
| `Ledger` | a part of each `History` | `MAX_LEDGER_RANGES` |
| `Leases` | a part of `PeerProgress` | `MAX_LEASE_RANGES` in each set |
| `DataReport` | a part of `RoundMetadata` | `MAX_REPORT_RANGES` |
"""

from __future__ import annotations

import enum
import operator
from itertools import zip_longest
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.base import Amount, Name, PeerId, Seconds, Token

STATUS_KEY = "zswarm/training"
MISMATCH_KEY = "zswarm/mismatch"
MISMATCH_TTL = 120.0
CONTRIBUTIONS_PREFIX = "zswarm/contributions/"
CONTRIBUTIONS_TTL = 86400.0
RECENT_BATCHES = 16  # among which a `TrainingStatus` counts the skipped ones
MAX_SHOWN_RANKS = 256  # that it lists

MAX_TALLY = 2**59  # steps, rounds and samples
MAX_RANKS = 2048  # of one FSDP job
MAX_UNREACHABLE = 32  # broken links that one peer reports
MAX_LISTED = 768  # contributors named in a round's metadata, which has to fit in a `gather`
MAX_PROBED_TENSORS = 1024  # entries in a probe of the weights
MAX_DIVERGED = 16  # peers with other weights that a round's metadata names
MAX_LEASE_RANGES = 128  # runs of positions in each of a peer's sets of leases
MAX_REPORT_RANGES = 1024  # in what one round has used
MAX_LEDGER_RANGES = 2048  # in what a history has used
MAX_CONTRIBUTORS = 512  # names whose contributions a history lists, which have to fit in a record
MAX_CONTRIBUTOR_NAME_BYTES = 80
MAX_CARRIED_CREDIT_BYTES = 12 * limits.KIB  # names and samples that a delegate passes on
MAX_CONFIG_BYTES = 64 * limits.MIB

Tally = Annotated[int, Meta(ge=0, le=MAX_TALLY)]
Head = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Ranks = Annotated[tuple[PeerId, ...], Meta(max_length=MAX_RANKS)]
Probe = Annotated[bytes, Meta(max_length=8 * MAX_PROBED_TENSORS)]
Figure = Annotated[float, Meta(ge=0, le=1e18)]

# A set of positions in the run's data: the start and the stop of each run of them, rising.
Ranges = tuple[Tally, ...]

# For each key of the parameter groups: one value for all groups, or one for each.
Hyperparameters = dict[str, list[int | float | tuple[float, ...] | None]]

# What all peers of a run must share, as sections of (label, value). Only the values count.
ConfigSections = list[list[tuple[str, str]]]

# A history's merit settles a tie in samples and rounds, before the hash does.
YIELDS, PLAIN, PREFERRED = 0, 1, 2


def progress_key(run_id: str) -> str:
    return f"zswarm/run/{run_id}"


def contributions_key(run_id: str) -> str:
    return CONTRIBUTIONS_PREFIX + run_id


def config_topic(run_id: str) -> str:
    return f"zswarm/config/{run_id}"


def _are_ranges(limit: int, *sets: Ranges) -> bool:
    return not any(
        len(bounds) % 2 or len(bounds) > 2 * limit or any(map(operator.ge, bounds, bounds[1:]))
        for bounds in sets
    )


class DataPlan(Struct, frozen=True, gc=False):
    """What all loaders of a run must share. Position `p` is in epoch `p // length`."""

    length: Annotated[int, Meta(ge=1, le=MAX_TALLY)]  # of the dataset
    total: Tally = 0  # the positions of all epochs; 0 for no end
    shuffle: bool = True
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


class Ledger(Struct, frozen=True, gc=False):
    """The positions that a history has used. Checkpoints store these fields by name."""

    plan: DataPlan
    done: Ranges = ()
    skipped: Tally = 0  # how many of them were given up, as their gradient was not finite
    inherited: bool = False  # from a checkpoint of another run, and not added to since

    def __post_init__(self) -> None:
        if not _are_ranges(MAX_LEDGER_RANGES, self.done):
            raise ValueError("the ledger's positions")


class Leases(Struct, frozen=True, array_like=True, gc=False):
    """The positions that one peer works on. See protocol/training/data/leases.py."""

    plan: DataPlan
    claimed: Ranges = ()
    reserved: Ranges = ()
    drawn: Ranges = ()
    counted: Ranges = ()
    takes_over: bool = False  # `claimed` is meant to include what others have reserved


class DataReport(Struct, frozen=True, array_like=True, gc=False):
    """The positions in a contribution to a round."""

    plan: DataPlan
    counted: Ranges = ()  # these go into the ledger
    partial: Ranges = ()  # these do once the other fragments of the model have had their rounds
    skipped: Tally = 0  # how many of `counted` are given up, and have no gradient in the round
    flush: bool = False  # the round is for the last positions, and counts even without weight


class Contribution(Struct, frozen=True, array_like=True, gc=False):
    """What the peers of one name have added to a model.

    Attributes:
        name: The member's, in a swarm with an owner, and otherwise the peer's.
        samples: Those that global steps have counted.
        steps: The global steps that had some of them.
    """

    name: Name
    samples: Tally
    steps: Tally

    def __post_init__(self) -> None:
        if len(self.name.encode()) > MAX_CONTRIBUTOR_NAME_BYTES:
            raise ValueError("the length of a contributor's name")


class History(Struct, frozen=True, gc=False):
    """The version of a model: the chain of rounds that made it. Equal heads mean equal models.

    Checkpoints store these fields by name.
    """

    head: Head  # a hash of the previous head and the round's id
    step: Tally = 0  # global steps
    rounds: Tally = 0  # links of the chain: steps, fragments of steps, and repairs of drift
    samples: Tally = 0
    merit: Annotated[int, Meta(ge=YIELDS, le=PREFERRED)] = PLAIN
    drifted: bool = False  # the next round averages the weights themselves
    origin: Token = ""  # the same for all that descend from one first round, or from one import
    source: Name = ""  # the `run_id` of the checkpoint that was imported, if one was
    finished: bool = False  # the run has ended, and no round follows
    ledger: Ledger | None = None  # None until a round has had batches of a loader
    # Only in a model's own history. See protocol/training/contributions.py.
    contributions: Annotated[tuple[Contribution, ...], Meta(max_length=MAX_CONTRIBUTORS)] = ()

    def __post_init__(self) -> None:
        table = self.contributions
        if table and (self.unattributed < 0 or len({entry.name for entry in table}) < len(table)):
            raise ValueError("the contributions")

    @property
    def unattributed(self) -> int:
        """The samples that `contributions` does not list."""
        return self.samples - sum(entry.samples for entry in self.contributions)

    def for_progress(self) -> History:
        """Without the contributions, which would make every progress record grow with the run."""
        return replace(self, contributions=()) if self.contributions else self

    @property
    def length(self) -> tuple[int, int]:
        """Samples first, then rounds, then merit, which is below 4 and so shares their number."""
        return self.samples, self.rounds * 4 + self.merit

    @property
    def order(self) -> tuple[int, int, str]:
        """A strict total order in which a history is above each of its ancestors."""
        return self.samples, self.rounds * 4 + self.merit, self.head


class Phase(enum.Enum):
    """What a peer is doing, as far as the others need to know."""

    TRAINING = "training"  # computes a batch, and joins a round when one is called
    READY = "ready"  # waits inside step(), with nothing more to compute for this round
    CALLING = "calling"  # asks everybody for a round
    CATCHING_UP = "catching up"  # downloads the state, and collects the rounds meanwhile
    ABSENT = "absent"  # joins no round before its next step()
    STUCK = "stuck"  # its trainer does not return from an update of the model
    CUT_OFF = "cut off"  # stays out of rounds, since its link to another peer is broken
    KEEPING = "keeping"  # has no model, but holds the run's state and gives it to others
    FOLLOWING = "following"  # only wants the run's state, and has none to give
    LEFT = "left"


class PeerProgress(Struct, frozen=True, array_like=True, gc=False):
    """Where one peer stands in a run. Each peer writes its own, and reads all the others'."""

    config: Token  # a digest of the settings and the model's shapes
    frozen: Token  # a digest of the frozen parameters; empty if they are not checked
    phase: Phase
    tip: History  # including the rounds that are committed but not yet applied
    applied: Head  # of the state that this peer could give to a joiner
    sharing: bool = True
    established: bool = False  # has been in a round of this run
    samples: Tally = 0  # gathered toward the round after `tip`
    batch: Tally = 0  # the size of the batch being computed
    pace: Seconds = 0.0  # the time that a batch takes; 0 if unknown
    elapsed: Seconds = 0.0  # the time spent on this batch so far
    patience: Seconds = 0.0  # how long this peer would wait for another's batch
    holds_until: Tally = 0  # its backlog is full once the history has this many rounds
    shards: Ranks = ()  # the ranks of an FSDP job
    client: bool = False
    failures: Tally = 0  # attempts of several rounds that it has given up
    min_group_size: Tally = 1
    unreachable: Annotated[tuple[PeerId, ...], Meta(max_length=MAX_UNREACHABLE)] = ()
    protects: bool = False  # no history of another origin may replace `tip`
    max_steps: Tally = 0  # 0 for none
    leases: Leases | None = None  # None without a loader
    samples_ahead: Tally = 0  # of `samples`, those that came too late for the round in flight


class RoundMetadata(Struct, frozen=True, array_like=True, gc=False):
    """The small facts that travel beside a round's tensors: one peer's, or a whole group's."""

    samples: Tally = 0
    used: bytes = b""  # a bit for each parameter that got a gradient
    hyper: Hyperparameters = {}
    sketch: Tally = 0  # a hash of a sample of the gradient; 0 for none
    weights: dict[PeerId, Amount] = {}  # of the contributors, once there is more than one stage
    shards: Ranks = ()
    reluctance: Tally = 0  # to be its group's delegate; the lowest is chosen
    failures: Tally = 0  # as in its progress, where more mean that it has left this attempt
    decision: Name = ""  # on the way down from the last stage: the id of that stage's round
    # The comparison of weights, every few steps. See protocol/training/drift.py.
    probe: Probe = b""  # this peer's, or that of its group's majority
    probe_of: Name = ""  # the peer that made it
    loaded_at: Tally = 0  # the round at which that peer last downloaded its state
    votes: Tally = 1  # the peers that agree with it
    drift: Amount = 0.0  # how far those are apart
    diverged: Annotated[dict[Name, Tally], Meta(max_length=MAX_DIVERGED)] = {}  # peer: tensor
    max_steps: Tally = 0  # the largest that a member has; 0 for none
    data: DataReport | None = None
    name: Name = ""  # that the sender is credited under, for a member that lacks its card
    credits: dict[Name, Tally] = {}  # a whole group's samples, by name
    norm: Amount = 0.0  # under max_norm_ratio: of this contribution, or the median of a group's
    left_out: bool = False  # on the way down: a later stage has left out the group that gets this


class TrainingStatus(Struct):
    """What one optimizer tells people, through the dashboard and `zswarm status`.

    Times are seconds before the record was written.
    """

    run_id: Name
    peer: PeerId
    step: Annotated[int, Meta(ge=0, le=2**62)]
    kind: Name = "optimizer"
    samples: Figure = 0
    target: Figure | None = None
    samples_per_second: Figure = 0.0
    state: Literal[
        "training", "averaging", "loading", "waiting", "evaluating", "idle", "finished"
    ] = "training"
    waiting: str = ""
    waited: Seconds = 0.0
    # Readers check these four entry by entry, so that one bad number does not hide a peer.
    metrics: Any = None  # a dict from names to floats, which may be NaN
    history: Any = None  # a list of (step, loss)
    curves: Any = None  # a dict of such lists, for the other names
    reported: Any = None  # a dict from names to the time of their latest report
    ttl: Seconds = 0.0  # with which it was stored, so that a reader can tell its age
    closed: bool = False  # the optimizer's last record
    ranks: Annotated[tuple[PeerId, ...], Meta(max_length=MAX_SHOWN_RANKS)] = ()  # beside rank 0
    # From the model's `History`.
    origin: Token = ""
    rounds: Tally = 0
    total_samples: Tally = 0
    finished: bool = False
    # Where the run has an end, or a loader.
    done: Annotated[float, Meta(ge=0, le=1)] | None = None
    time_left: Seconds | None = None
    max_steps: Tally = 0
    epoch: Figure | None = None  # the passes over the data so far
    epochs: Tally = 0
    # See optim/driver/activity.py.
    since_batch: Seconds = 0.0  # or since it joined
    since_advance: Seconds = 0.0  # likewise
    has_batches: bool = True
    has_advanced: bool = True
    has_rounds: bool = True  # it has been in a round since it joined
    idle_after: Seconds = 10.0
    stalled_after: Seconds = 60.0
    skipped: Annotated[int, Meta(ge=0, le=RECENT_BATCHES)] = 0
    batch_speed: Figure = 0.0
    best_batch_speed: Figure = 0.0


class MismatchNote(Struct):
    """Left behind by a peer that was refused, since its script has usually ended by then."""

    peer: PeerId
    name: Name
    prefix: Name
    reason: str


def encode(message: PeerProgress | RoundMetadata | ConfigSections) -> bytes:
    return msgspec.msgpack.encode(message)


def encode_contributions(history: History) -> bytes:
    """Without the ledger, which would not fit in a record beside a full table."""
    return msgspec.msgpack.encode(replace(history, ledger=None))


def decode_contributions(data: object) -> History | None:
    """None if `data` is malformed."""
    history: History | None = _decode(_HISTORY, data, limits.MAX_RECORD_BYTES)
    return history


def decode_progress(data: object) -> PeerProgress | None:
    """None if `data` is malformed."""
    progress: PeerProgress | None = _decode(_PROGRESS, data, limits.MAX_RECORD_BYTES)
    if progress is not None and (held := progress.leases) is not None:
        sets = held.claimed, held.reserved, held.drawn, held.counted
        return progress if _are_ranges(MAX_LEASE_RANGES, *sets) else None
    return progress


def decode_metadata(data: object) -> RoundMetadata:
    """Every member gets the same bytes, so all read malformed ones as the same empty metadata."""
    metadata: RoundMetadata = _decode(_METADATA, data, limits.MAX_GATHER_BYTES) or RoundMetadata()
    report = metadata.data
    if report is not None and not _are_ranges(MAX_REPORT_RANGES, report.counted, report.partial):
        return RoundMetadata()
    return metadata


def decode_config(data: object) -> ConfigSections:
    """No sections if `data` is malformed."""
    return _decode(_CONFIG, data, MAX_CONFIG_BYTES) or []


def config_difference(here: ConfigSections, there: ConfigSections) -> str | None:
    """The first few differences in the first section that has any, safe to print."""
    for ours, theirs in zip(here, there, strict=False):
        found = [
            printable(f"{mine[0] or other[0]} is {mine[1]} here, {other[1]} there")
            for mine, other in zip_longest(ours, theirs, fillvalue=("", "absent"))
            if mine[1] != other[1]
        ]
        if found:
            more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
            hint = " (check_frozen=False allows this)" if found[0].startswith("frozen ") else ""
            return "; ".join(found[:_SHOWN]) + more + hint
    return None


_SHOWN = 3
_PROGRESS = msgspec.msgpack.Decoder(PeerProgress)
_HISTORY = msgspec.msgpack.Decoder(History)
_METADATA = msgspec.msgpack.Decoder(RoundMetadata)
_CONFIG = msgspec.msgpack.Decoder(ConfigSections)


def _decode(decoder: msgspec.msgpack.Decoder[Any], data: object, limit: int) -> Any:
    if not isinstance(data, bytes) or len(data) > limit:
        return None
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
