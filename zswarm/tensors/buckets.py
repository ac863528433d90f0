"""Packs many tensors into a few flat buckets, so that each crosses to or from a device at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zswarm.tensors.devices import Streams, has_streams, transfer
from zswarm.tensors.layout import TensorSlice

BUCKET_BYTES = 16 << 20


@dataclass
class Bucket:
    """Elements [start, stop) of a flat host tensor, and the slices of tensors that lie there."""

    device: torch.device
    dtype: torch.dtype
    start: int
    stop: int
    slices: list[TensorSlice] = field(default_factory=list)

    def empty(self) -> Tensor:
        return torch.empty(self.stop - self.start, dtype=self.dtype, device=self.device)

    def pack(self, tensors: Sequence[Tensor | None], flat: Tensor | None = None) -> Tensor:
        """Into `flat`, or else into new memory on the device, with zeros for None and in gaps."""
        flat = self.empty().zero_() if flat is None else flat
        for box, place in self._pairs(tensors, flat):
            place.copy_(box)
        return flat

    def unpack(self, flat: Tensor, tensors: Sequence[Tensor | None]) -> None:
        for box, place in self._pairs(tensors, flat):
            box.copy_(place)

    def _pairs(
        self, tensors: Sequence[Tensor | None], flat: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for part in self.slices:
            if (tensor := tensors[part.tensor]) is not None:
                yield from pairs(tensor, part, flat[part.at - self.start :])


def plan_buckets(places: Iterable[tuple[TensorSlice, torch.device, torch.dtype]]) -> list[Bucket]:
    """Each dtype has one flat host tensor, in which its slices come in the order of their `at`."""
    buckets: list[Bucket] = []
    latest: dict[torch.dtype, Bucket] = {}
    for (tensor, start, stop, at), device, dtype in places:
        capacity = BUCKET_BYTES // dtype.itemsize
        while start < stop:
            bucket = latest.get(dtype)
            if bucket is None or bucket.device != device or at >= bucket.start + capacity:
                bucket = latest[dtype] = Bucket(device, dtype, at, at)
                buckets.append(bucket)
            elements = min(stop - start, bucket.start + capacity - at)
            bucket.slices.append(TensorSlice(tensor, start, start + elements, at))
            start, at = start + elements, at + elements
            bucket.stop = at
    return buckets


class BucketCopier:
    """Copies lists of tensors between the host and wherever they are, for one thread at a time.

    All goes through one pinned buffer on the calling thread's streams, and is done on return.
    Casts happen on the host, so a device never sees a dtype that the tensors do not have.
    """

    def __init__(self) -> None:
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")

    def download(self, tensors: Sequence[Tensor], hosts: Sequence[Tensor]) -> None:
        for tensor, host in zip(tensors, hosts, strict=True):
            if tensor.is_cpu:
                host.copy_(tensor)
        for bucket, staging in self._buckets(tensors):
            transfer(staging, bucket.pack(tensors))
            Streams.current([bucket.device]).wait()
            bucket.unpack(staging, hosts)

    def upload(self, hosts: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for tensor, host in zip(tensors, hosts, strict=True):
            if tensor.is_cpu and tensor is not host:
                tensor.copy_(host)
        for bucket, staging in self._buckets(tensors):
            bucket.unpack(transfer(bucket.empty(), bucket.pack(hosts, staging)), tensors)
            Streams.current([bucket.device]).wait()

    def on_host(self, tensors: Sequence[Tensor], copy: bool = False) -> list[Tensor]:
        """Host copies. Without `copy`, a tensor that is on the host stands for itself."""
        hosts = [t if t.is_cpu and not copy else torch.empty_like(t, device="cpu") for t in tensors]
        moved = [index for index, host in enumerate(hosts) if host is not tensors[index]]
        self.download([tensors[index] for index in moved], [hosts[index] for index in moved])
        return hosts

    def _buckets(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Bucket, Tensor]]:
        places, ends = [], dict[torch.dtype, int]()
        for index, tensor in enumerate(tensors):
            if not tensor.is_cpu:
                at = ends.get(tensor.dtype, 0)
                ends[tensor.dtype] = at + tensor.numel()
                part = TensorSlice(index, 0, tensor.numel(), at)
                places.append((part, tensor.device, tensor.dtype))
        for bucket in plan_buckets(places):
            size = (bucket.stop - bucket.start) * bucket.dtype.itemsize
            if size > len(self._staging):
                pin = has_streams(bucket.device)
                with torch.inference_mode(False):  # so that any later caller may write it
                    self._staging = torch.empty(
                        size, dtype=torch.uint8, device="cpu", pin_memory=pin
                    )
            yield bucket, self._staging[:size].view(bucket.dtype)


def pairs(tensor: Tensor, part: TensorSlice, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of a slice of `tensor`, each with the part of `flat` that corresponds to it."""
    at = 0
    # `.data` has a version counter of its own, so writes leave a pending backward() working.
    for box in _boxes(tensor.data, part.start, part.stop):
        yield box, flat[at : at + box.numel()].view(box.shape)
        at += box.numel()


def _boxes(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover elements [start, stop) in row-major order, at most two a dimension."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.view(-1)[start:stop]
        return
    row = tensor.numel() // len(tensor)
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        yield from _boxes(tensor[first], head, tail)
        return
    if head:
        yield from _boxes(tensor[first], head, row)
        first += 1
    if first < last:
        yield tensor[first:last]
    if tail:
        yield from _boxes(tensor[last], 0, tail)
