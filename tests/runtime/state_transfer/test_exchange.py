"""What `StateExchange` promises to the owner of a state."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch

from tests.runtime.state_transfer.peers import MIB, linux_only, segments, weights
from tests.waiting import until
from zswarm import ConfigError, NoDonorError, ZswarmError
from zswarm.protocol.transfer.events import ReadChunks
from zswarm.runtime.state_transfer import donor_driver, joiner_driver
from zswarm.runtime.state_transfer.exchange import StateExchange
from zswarm.tensors.snapshot import joiner_copy, layout
from zswarm.tensors.tensorset import TensorSet


class Source:
    editing = contextlib.nullcontext

    def __init__(self, cluster, version=(0, 0), metadata=None, **options):
        self.tensors, self.metadata = [weights(version[0])], metadata
        self.schema = TensorSet(self.tensors).schema
        self.nbytes = self.schema.nbytes
        self.version = lambda: version
        self.applied = []
        self.swarm = cluster.swarm(**options)
        self.exchange = StateExchange(self.swarm.engine, "run", self, sharing=True)
        cluster.stack.callback(self.exchange.close)

    @contextlib.contextmanager
    def reading(self):
        yield self.version(), self.tensors, self.metadata

    def apply(self, version, tensors, metadata):
        self.applied.append((version, tensors))

    def load(self, **options):
        return self.exchange.load(timeout=30, progress=False, **options)


def test_donors_restricts_the_candidates(cluster):
    older, _, joiner = Source(cluster, (1, 7, 0)), Source(cluster, (2, 0, 0)), Source(cluster)
    assert joiner.load(donors=[older.swarm.peer_id]).result().version == (1, 7, 0)
    assert joiner.load().result().version == (2, 0, 0)
    for (_, (tensor,)), seed in zip(joiner.applied, (1, 2), strict=True):
        assert torch.equal(tensor, weights(seed))
    with pytest.raises(ConfigError, match="donors"):
        joiner.load(donors=older.swarm.peer_id)


def test_cancel_is_refused_once_the_state_is_being_applied(cluster):
    Source(cluster, (1, 0))
    joiner, meeting = Source(cluster), threading.Barrier(2, timeout=30)
    joiner.apply = lambda *state: (meeting.wait(), meeting.wait())
    future = joiner.load()
    meeting.wait()
    assert not future.cancel()
    meeting.wait()
    assert future.result().version == (1, 0)


def test_a_cancel_just_before_the_end_applies_nothing(cluster):
    Source(cluster, (1, 0))
    joiner, meeting = Source(cluster), threading.Barrier(2, timeout=30)
    future = joiner.exchange.load(
        timeout=30, progress=lambda done, total: done == total and (meeting.wait(), meeting.wait())
    )
    meeting.wait()
    assert future.cancel()
    meeting.wait()
    joiner.load().result()
    assert len(joiner.applied) == 1


@pytest.fixture
def copies(monkeypatch):
    """The memory of every download, for as long as it lives without the garbage collector."""
    alive, unpack = weakref.WeakSet(), joiner_copy.SnapshotCopy.unpack

    def noting(copy, *arguments):
        alive.add(copy._memory)
        return unpack(copy, *arguments)

    monkeypatch.setattr(joiner_copy.SnapshotCopy, "unpack", noting)
    gc.disable()
    yield alive
    gc.enable()


def test_an_error_in_apply_fails_the_load_and_does_not_pin_the_download(cluster, copies):
    Source(cluster, (1, 0))
    joiner = Source(cluster)
    joiner.apply = lambda *state: 1 / 0
    future = joiner.load()
    assert isinstance(future.exception(), ZeroDivisionError)
    until(lambda: not copies, 5)


def test_the_download_is_freed_with_the_last_use_of_its_metadata(cluster, copies):
    Source(cluster, (1, 0), {"momentum": weights(5)})
    joiner = Source(cluster)
    joiner.apply = lambda *state: None
    loaded = joiner.load().result()
    assert copies and torch.equal(loaded.metadata["momentum"], weights(5))
    del loaded
    until(lambda: not copies, 5)


def test_a_state_far_larger_than_the_model_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(joiner_driver, "STATE_MULTIPLE", 1)
    monkeypatch.setattr(joiner_driver, "STATE_EXTRA_BYTES", MIB)
    donor, joiner = Source(cluster, (1, 0), weights()), Source(cluster)
    with pytest.raises(NoDonorError, match="state of 16 MiB; this model's limit is 9 MiB"):
        joiner.load().result()
    assert "state_bytes_sent" not in donor.swarm.stats()


def test_a_state_that_cannot_be_decoded_is_not_applied(cluster, monkeypatch):
    monkeypatch.setattr(layout, "encode_value", lambda value: b"nonsense")
    Source(cluster, (1, 0))
    joiner = Source(cluster)
    with pytest.raises(NoDonorError, match="malformed"):
        joiner.load().result()
    assert not joiner.applied


@linux_only
def test_a_joiner_that_pulls_without_reading_gets_a_bounded_amount(cluster):
    link = cluster.throttle(hold_after=MIB)
    donor, joiner = Source(cluster, (1, 0), behind=link), Source(cluster, client_mode=True)
    future = joiner.load()
    assert link.holding.wait(30)
    engine = donor.swarm.engine
    driver = engine.service(donor_driver.DonorDriver)

    def pull(peer):
        (lease,) = peer.donor.leases.values()
        driver._on_read(ReadChunks(lease.snapshot.id, lease.peer, lease.ticket, (0,) * 200, False))

    for _ in range(20):  # 500 MiB in all
        engine.query(pull)
    link.reset()
    future.result()
    assert 32 * MIB < donor.swarm.stats()["state_bytes_sent"] < 128 * MIB
    until(lambda: not segments() and not driver._unsent)


def test_a_closed_exchange_neither_gives_nor_loads(cluster):
    closed, joiner = Source(cluster, (1, 0), name="closed"), Source(cluster)
    closed.exchange.close()
    closed.exchange.sharing = True
    with pytest.raises(ZswarmError, match="closed"):
        closed.load()
    with pytest.raises(NoDonorError, match="closed +has nothing"):
        joiner.load().result()
