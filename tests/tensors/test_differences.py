import random

import pytest
import torch

from tests.tensors.test_snapshot import take
from zswarm.tensors.snapshot import differences
from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy


class Donor:
    def __init__(self):
        self.snapshot = None

    def publish(self, weights, note=""):
        self.schema, snapshot, self.manifest = take([weights], note)
        if self.snapshot is not None:
            snapshot.note_changes(self.snapshot)
            self.snapshot.free()
        self.snapshot = snapshot

    def give(self, old=None, slow=True):
        """A whole copy, and the bytes that it took."""
        copy, sent = SnapshotCopy(self.manifest, old), 0
        for index in range(self.manifest.chunks):
            found = old and self.snapshot.read_difference(index, old.manifest.hash_of(index), slow)
            payload = found or self.snapshot.read(index, False)[0]
            assert copy.store(index, payload, False, bool(found))
            sent += len(payload)
        return copy, sent


def change(weights, share):
    chosen = torch.rand(weights.shape) < share
    weights[chosen] = torch.randn(int(chosen.sum())).to(weights.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_any_older_copy_becomes_the_newest_bit_for_bit(dtype):
    rng, donor, copies = random.Random(0), Donor(), [None]
    torch.manual_seed(0)
    weights = (torch.randn(131_001) * 50).to(dtype)
    for _ in range(40):
        change(weights, rng.choice([0, 0.001, 0.01, 0.01, 0.3, 1]))
        donor.publish(weights, note := "x" * rng.choice([0, 1, 7, 3000]))  # moves the end
        copy, sent = donor.give(rng.choice(copies[-6:]), slow=rng.random() < 0.7)
        (found,), metadata = copy.unpack(donor.schema, kept=True)
        assert torch.equal(found, weights) and metadata == note
        assert sent <= donor.manifest.size
        copies.append(copy)


@pytest.mark.parametrize(("share", "saving"), [(0, 1000), (0.01, 25), (0.3, 2.5)])
def test_a_difference_is_about_as_small_as_the_change(share, saving):
    donor, weights = Donor(), torch.randn(1_000_000).bfloat16()
    donor.publish(weights)
    old, whole = donor.give()
    change(weights, share)
    donor.publish(weights, "a longer note")
    assert donor.give(old)[1] * saving < whole


def test_the_log_of_changes_is_bounded():
    donor, weights = Donor(), torch.randn(30_000).bfloat16()
    for share in [0.0005] * 70 + [0.3] * 10:
        change(weights, share)
        donor.publish(weights)
        for log in donor.snapshot._changes.values():
            assert 0 < len(log) <= differences.MAX_CHANGES
            assert sum(len(each.mask) for each in log) <= donor.manifest.chunk_bytes / 4


def test_a_difference_that_is_damaged_or_from_other_bytes_is_not_kept():
    donor, stranger, weights = Donor(), Donor(), torch.randn(10_000)
    donor.publish(weights)
    stranger.publish(weights + 1)
    old = donor.give()[0]
    change(weights, 0.01)
    donor.publish(weights)
    good = bytes(donor.snapshot.read_difference(0, old.manifest.hash_of(0), True))
    for payload in (b"", good[:3], good[:9], good[:-1], good[:-2], good[:-2] + b"??", bytes(4)):
        assert not SnapshotCopy(donor.manifest, old).store(0, payload, False, True)
    for other in (None, stranger.give()[0]):
        assert not SnapshotCopy(donor.manifest, other).store(0, good, False, True)
    assert SnapshotCopy(donor.manifest, old).store(0, good, False, True)
