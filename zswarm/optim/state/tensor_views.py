"""Views plain, complex and distributed tensors alike: as the real values on this rank."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import xxhash
from torch import Tensor

_HASH_CHUNK = 1 << 24


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "to_local")


def is_offloaded(tensor: Any) -> bool:
    """Whether it is a shard that FSDP's CPUOffloadPolicy keeps away from its mesh's device."""
    return is_sharded(tensor) and local(tensor).device.type != tensor.device_mesh.device_type


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory and outside autograd."""
    part: Any = tensor.detach()
    if type(part) is not Tensor:
        part = part.to_local() if is_sharded(part) else part
        part = part if _is_wrapper(part) else part.as_subclass(Tensor)
    return part  # type: ignore[no-any-return]


def real(tensor: Tensor) -> Tensor:
    """`local`, with complex numbers as pairs of real ones."""
    part = local(tensor)
    return torch.view_as_real(part) if part.is_complex() else part


def _is_wrapper(tensor: Tensor) -> bool:
    """A subclass that keeps its values in its own way, such as a weight in 4 bits."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_opaque(tensor: Tensor) -> bool:
    """Whether its values are not plain strided memory: sparse, nested, quantized or wrapped."""
    part = local(tensor) if is_sharded(tensor) else tensor
    return part.layout != torch.strided or part.is_nested or part.is_quantized or _is_wrapper(part)


def repeats(tensor: Tensor) -> bool:
    """Whether it was made by expand(), so that torch refuses to write to it."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in steps) and tensor.numel() > 0


def overlaps(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The pairs of positions, the lower first, whose tensors may share memory."""
    spans = []
    for index, part in enumerate(map(local, tensors)):
        if part.numel():
            last = sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True))
            start = part.data_ptr()
            spans.append((str(part.device), start, start + (last + 1) * part.itemsize, index))
    spans.sort()
    pairs = []
    for place, (device, _, end, index) in enumerate(spans):
        for other_device, start, _, other in islice(spans, place + 1, None):
            if other_device != device or start >= end:
                break
            pairs.append((min(index, other), max(index, other)))
    return pairs


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{tuple(shape)} {str(dtype).removeprefix('torch.')}"


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `zeros_like(tensor)`, which its gradient and its optimizer state have."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


def has_public_dtensor() -> bool:
    return hasattr(importlib.import_module("torch.distributed.tensor"), "DTensor")


def shaped_like(parameter: Any, part: Tensor) -> Tensor:
    """The inverse of local(): `part` as this rank's share of a tensor laid out as `parameter`."""
    if not is_sharded(parameter):
        return part
    if is_offloaded(parameter):  # from_local() would move `part` to the mesh's device
        whole: Tensor = torch.empty_like(parameter, dtype=part.dtype)
        local(whole).copy_(part)
        return whole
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
        for stored in _stored(local(tensor)):
            for piece in real(stored.resolve_conj()).reshape(-1).split(_HASH_CHUNK):
                if piece.numel():
                    # contiguous() keeps the odd stride of a single element, and view() refuses it.
                    flat = piece.cpu().resolve_neg().contiguous().as_strided(piece.shape, (1,))
                    state.update(flat.view(torch.uint8).numpy().data)
    return state.hexdigest()


def _stored(tensor: Any) -> Iterator[Tensor]:
    """The plain tensors that hold a tensor's values."""
    if not is_opaque(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _stored(getattr(tensor, name))
    elif _is_wrapper(tensor):
        yield torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    elif tensor.is_quantized:
        yield tensor.dequantize()
    elif tensor.is_nested:
        yield from tensor.unbind()
    elif tensor.is_mkldnn:
        yield tensor.to_dense()
    else:
        entries = tensor.to_sparse_coo().coalesce()
        yield from (entries.indices(), entries.values())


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
