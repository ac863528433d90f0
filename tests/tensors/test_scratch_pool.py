import torch

from zswarm import buffer_pool
from zswarm.tensors.scratch_pool import ScratchPool


def test_scratch_is_reused_after_chunks_have_changed_their_size(monkeypatch):
    scratch = ScratchPool()
    small = [scratch.take(2**18, torch.uint8) for _ in range(100)]
    small.clear()
    mapped, usual = [], buffer_pool.map_anonymous
    monkeypatch.setattr(
        buffer_pool, "map_anonymous", lambda size, huge: mapped.append(size) or usual(size)
    )
    for _ in range(10):
        scratch.take(2**22, torch.uint8)
    assert len(mapped) == 1
