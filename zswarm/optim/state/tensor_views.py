"""Views plain, complex and distributed tensors alike: as the real values on this rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

_HASH_CHUNK = 1 << 24


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory and outside autograd."""
    part: Any = tensor.detach()
    return part.to_local() if is_sharded(part) else part  # type: ignore[no-any-return]


def real(tensor: Tensor) -> Tensor:
    """`local`, with complex numbers as pairs of real ones."""
    part = local(tensor)
    return torch.view_as_real(part) if part.is_complex() else part


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `zeros_like(tensor)`, which its gradient and its optimizer state have."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


def shaped_like(parameter: Any, part: Tensor) -> Tensor:
    """The inverse of local(): `part` as this rank's share of a tensor laid out as `parameter`."""
    if not is_sharded(parameter):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part,
        parameter.device_mesh,
        parameter.placements,
        run_check=False,
        shape=parameter.shape,
        stride=parameter.stride(),
    )


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A hash of every byte, the same on any device."""
    state = xxhash.xxh3_128()
    for tensor in tensors:
        for piece in real(tensor).reshape(-1).split(_HASH_CHUNK):
            if piece.numel():
                state.update(piece.cpu().contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()


def sample(tensors: list[Tensor], count: int) -> list[float]:
    """About `count` values from places that depend only on the shapes."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    chosen = tensors[:: -(-len(tensors) // 16) or 1]
    values: list[float] = []
    for tensor in chosen:
        flat, each = tensor.reshape(-1), max(1, count // len(chosen))
        values += flat[:: (len(flat) // each) | 1][:each].tolist()
    return values


def all_finite(tensors: list[Tensor]) -> bool:
    """Sums are twenty times cheaper than isfinite(), but can overflow by themselves."""
    sums: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        sums.setdefault((tensor.device, tensor.dtype), []).append(tensor.sum())
    if all(torch.stack(group).isfinite().all() for group in sums.values()):
        return True
    return all(tensor.isfinite().all() for tensor in tensors)
