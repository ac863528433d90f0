"""The round buffer: the flat memory that rounds average, so that none ever touches the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zswarm.tensors.buckets import BucketCopier
from zswarm.tensors.compression import working_dtype
from zswarm.tensors.norms import total_norm

_ALIGNMENT = 16  # elements; fused kernels want aligned gradients


@dataclass(frozen=True)
class BufferSlot:
    """The place of one parameter, or of one of the model's buffers."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    buffer: bool = False  # never compressed with loss


def parameter_slot(name: str, values: Tensor) -> BufferSlot:
    return BufferSlot(name, values.shape, working_dtype(values.dtype))


def buffer_slot(name: str, values: Tensor) -> BufferSlot:
    # In float64 the mean of equal values rounds back to them, so constants stay constant.
    dtype = torch.float64 if values.is_floating_point() else values.dtype
    return BufferSlot(name, values.shape, dtype, buffer=True)


def read_buffers(copier: BucketCopier, buffers: Sequence[Tensor], views: Sequence[Tensor]) -> None:
    copier.download(buffers, views)
    for view in views:
        if view.is_floating_point():
            view.nan_to_num_(0.0, 0.0, 0.0)


def write_buffers(copier: BucketCopier, buffers: Sequence[Tensor], views: Sequence[Tensor]) -> None:
    new = []
    for values, view in zip(copier.on_host(buffers), views, strict=True):
        if view.is_floating_point():
            # Attention masks hold infinities, which cannot be averaged and have to stay.
            # So does a NaN, unless another peer has a number there.
            stays = values.isinf() | (values.isnan() & (view == 0))
            view = torch.where(stays, values, view.to(values))
        new.append(view)
    copier.upload(new, buffers)


class FlatBuffer:
    """One flat host tensor for each dtype, allocated at first use, and a view for each slot.

    Attributes:
        starts: Where each slot begins in the flat tensor of its dtype.
    """

    def __init__(self, slots: Sequence[BufferSlot]) -> None:
        self.slots = list(slots)
        self._pinned = False
        self._sizes: dict[torch.dtype, int] = {}
        self.starts = []
        for slot in self.slots:
            start = -(-self._sizes.get(slot.dtype, 0) // _ALIGNMENT) * _ALIGNMENT
            self.starts.append(start)
            self._sizes[slot.dtype] = start + slot.shape.numel()
        self.nbytes = sum(size * dtype.itemsize for dtype, size in self._sizes.items())

    @cached_property
    def flats(self) -> list[Tensor]:
        return [
            torch.zeros(n, dtype=dtype, device="cpu", pin_memory=self._pinned)
            for dtype, n in self._sizes.items()
        ]

    @cached_property
    def views(self) -> list[Tensor]:
        return self._cut(self.flats)

    def pin(self) -> None:
        """Move to pinned memory. The tensors stay the same objects, so averagers follow them."""
        if not self._pinned and "flats" in vars(self):
            for flat in self.flats:
                flat.data = torch.empty_like(flat, pin_memory=True).copy_(flat)
            for view, moved in zip(self.views, self._cut(self.flats), strict=True):
                view.data = moved
        self._pinned = True

    def release(self) -> None:
        for name in ("views", "flats"):
            vars(self).pop(name, None)

    def parameter_norm(self) -> float:
        pairs = zip(self.slots, self.views, strict=True)
        return total_norm(view for slot, view in pairs if not slot.buffer)

    def copy(self) -> list[Tensor]:
        return [flat.clone() for flat in self.flats]

    def views_of(self, flats: list[Tensor] | None) -> list[Tensor]:
        """The slots in a copy, or in this buffer itself."""
        return self.views if flats is None or flats is self.flats else self._cut(flats)

    def _cut(self, flats: list[Tensor]) -> list[Tensor]:
        by_dtype = {flat.dtype: flat for flat in flats}
        return [
            by_dtype[slot.dtype][start : start + slot.shape.numel()].view(slot.shape)
            for slot, start in zip(self.slots, self.starts, strict=True)
        ]
