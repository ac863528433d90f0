"""Accumulates the mean of gradients from a GPU, and writes the averaged one back to `.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from zswarm.optim.state.flat_buffer import FlatBuffer
from zswarm.tensors.buckets import Bucket, plan_buckets
from zswarm.tensors.devices import Streams, has_streams, transfer
from zswarm.tensors.layout import TensorSlice

Home = torch.device | Literal["device"]  # of the mean between batches; "device" is the model's


class DeviceMean:
    """The device does all arithmetic, a bucket at a time, and the host only queues it.

    If the mean's home is the host, it lives in the pinned round buffer: for each batch a bucket
    goes up, takes in the gradients and comes down again. The stream keeps these copies in order, so
    nobody waits for them until `settle`. It holds for one placement of the parameters.
    """

    def __init__(self, buffer: FlatBuffer, devices: Sequence[torch.device], home: Home) -> None:
        self._buffer, self._home = buffer, home
        used = {*devices, home} if isinstance(home, torch.device) else set(devices)
        self._streamed = set(filter(has_streams, used))
        self._buckets = plan_buckets(
            (TensorSlice(index, 0, slot.shape.numel(), at), device, slot.dtype)
            for index, (device, slot, at) in enumerate(
                zip(devices, buffer.slots, buffer.starts, strict=False)
            )
        )
        self._at_home: list[Tensor] = []
        self._buffer_is_behind = False
        self._queued_on = Streams({})
        self._left_out: Tensor | int = 0  # samples of bad batches that the host does not know of

    def prepare(self) -> None:
        """Only while no round is using the buffer."""
        if self._streamed:
            self._buffer.pin()

    def add(self, gradients: list[Tensor | None], size: int, had: int, bad: Tensor | None) -> None:
        """Mix `size` samples into the mean of `had`, unless `bad` is set. None stands for zeros."""
        self.prepare()
        counted: Tensor | int = size
        if bad is not None:
            counted = ~bad * size
            self._left_out = self._left_out + bad * size
        total = had + size - self._left_out
        homes = self._homes(self._buffer.flats)
        sources = homes if self._buffer_is_behind else self._on_host(self._buffer.flats)
        self._queued_on, self._buffer_is_behind = (
            Streams.current(self._streamed),
            bool(self._at_home),
        )
        for bucket, source, home in zip(self._buckets, sources, homes, strict=True):
            values = bucket.pack(gradients)
            if bad is not None:
                values.masked_fill_(bad, 0)
            if had and isinstance(total, Tensor):
                share = counted / total.clamp(min=1).to(bucket.dtype)
                values = _fetch(bucket, source).lerp_(values, share)
            elif had:
                values = _fetch(bucket, source).lerp_(values, size / total)
            transfer(home, values)
            del values  # before the next bucket is made

    def settle(self) -> None:
        """Afterwards the round buffer holds the mean, and the host may read and write it."""
        if self._buffer_is_behind:
            with self._queued_on.entered():
                hosts = self._on_host(self._buffer.flats)
                for host, home in zip(hosts, self._at_home, strict=True):
                    transfer(host, home)
        self._queued_on.wait()
        self._queued_on = Streams({})
        self.discard()

    def discard(self) -> None:
        self._buffer_is_behind, self._left_out = False, 0

    @contextlib.contextmanager
    def loaded(
        self, flats: list[Tensor], targets: list[Tensor | None], borrowed: list[Tensor | None]
    ) -> Iterator[None]:
        """Put the result of a round in `targets`, and use up `flats`.

        Those that are `borrowed` get their own values back afterwards. These wait where the mean
        was, so the device needs no room for a second set of gradients.
        """
        self._queued_on = Streams.current(self._streamed)
        parked = []
        try:
            places = zip(self._buckets, self._on_host(flats), self._homes(flats), strict=True)
            for bucket, host, home in places:
                mean = transfer(bucket.empty(), host)
                if any(borrowed[part.tensor] is not None for part in bucket.slices):
                    parked.append((bucket, transfer(home, bucket.pack(borrowed))))
                bucket.unpack(mean, targets)
                del mean
            yield
        finally:
            for bucket, home in parked:
                bucket.unpack(_fetch(bucket, home), borrowed)

    def _on_host(self, flats: list[Tensor]) -> list[Tensor]:
        by_dtype = {flat.dtype: flat for flat in flats}
        return [by_dtype[bucket.dtype][bucket.start : bucket.stop] for bucket in self._buckets]

    def _homes(self, flats: list[Tensor]) -> list[Tensor]:
        if self._home == torch.device("cpu"):
            return self._on_host(flats)
        if not self._at_home:
            for bucket in self._buckets:
                device = bucket.device if self._home == "device" else self._home
                size = bucket.stop - bucket.start
                self._at_home.append(torch.empty(size, dtype=bucket.dtype, device=device))
        return self._at_home


def _fetch(bucket: Bucket, values: Tensor) -> Tensor:
    return values if values.device == bucket.device else transfer(bucket.empty(), values)
