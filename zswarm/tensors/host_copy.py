"""Moves values between the user's tensors and flat host memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from zswarm.tensors.buckets import Bucket, pairs, plan_buckets
from zswarm.tensors.devices import Streams, single_threaded, transfer
from zswarm.tensors.layout import FlatVector, Span, TensorSlice
from zswarm.tensors.memory import bytes_of, copy_all, is_contiguous_cpu
from zswarm.tensors.scratch_pool import ScratchPool
from zswarm.tensors.tensorset import TensorSet
from zswarm.wire.scattered import Scattered

_UPLOAD_ELEMENTS = 2**20

_one_at_a_time = threading.Lock()  # for devices that allow only one thread


class _Run(NamedTuple):
    """Consecutive views of contiguous CPU tensors, which one `torch.cat` gathers."""

    at: int
    elements: int
    views: list[Tensor]


_Step = _Run | TensorSlice | Bucket


class _Writes(NamedTuple):
    """The copies that take the staging into the tensors, planned once."""

    direct: list[tuple[memoryview, memoryview]]  # (target, source)
    strided: list[tuple[TensorSlice, Tensor]]
    uploads: list[tuple[Bucket, Tensor]]


class HostCopier:
    """Reads chunks from a `TensorSet` and writes results to it, for `ChunkOps`.

    It holds for one `binding`: `Buffers` makes a new one when a tensor's memory has moved. Reads
    may run on several threads at once. `direct` says that all tensors are contiguous and on the
    CPU.

    Such tensors are reached through flat views that are made once. Those on a device are packed
    there, so that a chunk crosses in one copy, through pinned memory and on streams of our own. No
    view of them is kept, so memory that the user frees on a device is really freed.
    """

    def __init__(self, tensor_set: TensorSet, scratch: ScratchPool) -> None:
        self.binding = tensor_set.binding
        self._tensors = tensor_set.tensors
        # `.data` has a version counter of its own, so writes leave a pending backward() working.
        self._flat = [
            tensor.data.as_strided((tensor.numel(),), (1,)) if is_contiguous_cpu(tensor) else None
            for tensor in self._tensors
        ]
        self.direct = all(flat is not None for flat in self._flat)
        self._devices = tensor_set.devices
        self._streams = Streams.new(self._devices)
        self._scratch = ScratchPool(pinned=True) if self._streams else scratch
        self._reads: dict[Span, list[_Step]] = {}
        self._writes: _Writes | None = None
        self._bytes: dict[int, memoryview] = {}
        self._targets: dict[Span, list[tuple[memoryview, slice]]] = {}
        self._scattered: dict[Span, Scattered | None] = {}

    def wait_for_caller_stream(self) -> None:
        """Order our copies after the kernels that the calling thread has queued so far."""
        if self._streams:
            self._streams.follow(Streams.current(self._devices))

    def read(self, span: Span) -> Tensor:
        """The span's values with zeros as padding. It may be the user's memory: never write it."""
        steps = self._reads.get(span)
        if steps is None:
            steps = self._reads[span] = self._plan_read(span)
        first = steps[0]
        if len(steps) == 1 and isinstance(first, _Run) and len(first.views) == 1:
            return first.views[0]
        out = self._scratch.take(span.elements, span.vector.dtype)
        if isinstance(first, Bucket):
            with self._on_devices():
                for step in steps:
                    if isinstance(step, Bucket):
                        transfer(out[step.start : step.stop], step.pack(self._tensors))
        # Only now, as a bucket also covers what lies between its tensors.
        for step in steps:
            if isinstance(step, _Run):
                run = out if len(steps) == 1 else out[step.at : step.at + step.elements]
                torch.cat(step.views, out=run)
            elif isinstance(step, TensorSlice):
                for box, flat in pairs(self._tensors[step.tensor], step, out[step.at :]):
                    flat.copy_(box)
        return out

    def scattered(self, span: Span) -> Scattered | None:
        """An unpadded span as views of the user's memory, if `read` would have to gather it."""
        if span not in self._scattered:
            views = [view for view, _ in self._plan_targets(span)] if self.direct else []
            self._scattered[span] = Scattered(views) if len(views) > 1 else None
        return self._scattered[span]

    def write(self, staging: Mapping[FlatVector, Tensor]) -> None:
        """Copy the staging, which must be the same every time, into the tensors."""
        # Plan everything first, so that an error comes before any tensor has been changed.
        if self._writes is None:
            self._writes = self._plan_write(staging)
        copy_all(self._writes.direct)
        if self._writes.strided or self._writes.uploads:
            with torch.inference_mode():  # the only mode that may write tensors born in it
                for part, source in self._writes.strided:
                    for box, flat in pairs(self._tensors[part.tensor], part, source):
                        box.copy_(flat)
                for bucket, source in self._writes.uploads:
                    self._upload(bucket, source)

    def write_spans(self, sources: Mapping[Span, memoryview]) -> None:
        """Copy each span's bytes into the tensors, which must be `direct`."""
        for span in sources:  # plan everything first, as in `write`
            if span not in self._targets:
                self._targets[span] = list(self._plan_targets(span))
        copy_all(
            (target, source[within])
            for span, source in sources.items()
            for target, within in self._targets[span]
        )

    def _plan_targets(self, span: Span) -> Iterator[tuple[memoryview, slice]]:
        size = span.vector.dtype.itemsize
        for tensor, start, stop, at in span.vector.slices(span.start, span.stop):
            target = self._bytes_of(tensor)[start * size : stop * size]
            yield target, slice(at * size, (at + stop - start) * size)

    def _bytes_of(self, tensor: int) -> memoryview:
        view = self._bytes.get(tensor)
        if view is None:
            flat = self._flat[tensor]
            assert flat is not None
            view = self._bytes[tensor] = bytes_of(flat)
        return view

    def _upload(self, bucket: Bucket, source: Tensor) -> None:
        if self._streams:
            source = self._scratch.take(len(source), source.dtype).copy_(source)
        with self._on_devices():
            bucket.unpack(transfer(bucket.empty(), source), self._tensors)

    def _plan_write(self, staging: Mapping[FlatVector, Tensor]) -> _Writes:
        writes = _Writes([], [], [])
        for vector, values in staging.items():
            for part in vector.slices(0, vector.length):
                source = values[part.at : part.at + part.stop]
                if self._flat[part.tensor] is not None:
                    writes.direct.append((self._bytes_of(part.tensor), bytes_of(source)))
                elif self._tensors[part.tensor].is_cpu:
                    writes.strided.append((part, source))
            for start in range(0, vector.length if self._devices else 0, _UPLOAD_ELEMENTS):
                span = Span(vector, start, min(start + _UPLOAD_ELEMENTS, vector.length))
                for bucket in self._buckets(span):
                    writes.uploads.append((bucket, values[start:][bucket.start : bucket.stop]))
        return writes

    def _buckets(self, span: Span) -> list[Bucket]:
        return plan_buckets(
            (part, self._tensors[part.tensor].device, span.vector.dtype)
            for part in span.vector.slices(span.start, span.stop)
            if not self._tensors[part.tensor].is_cpu
        )

    def _plan_read(self, span: Span) -> list[_Step]:
        """The buckets come first."""
        padding = torch.zeros(span.vector.codec.block, dtype=span.vector.dtype, device="cpu")
        steps: list[_Step] = [*self._buckets(span)] if self._devices else []
        views: list[Tensor] = []
        end = 0

        def close_run() -> None:
            if views:
                elements = sum(map(Tensor.numel, views))
                steps.append(_Run(end - elements, elements, views.copy()))
                views.clear()

        for part in span.vector.slices(span.start, span.stop):
            flat, elements = self._flat[part.tensor], part.stop - part.start
            if flat is None:
                close_run()
                if self._tensors[part.tensor].is_cpu:
                    steps.append(part)
            else:
                views.append(flat if elements == len(flat) else flat[part.start : part.stop])
            gap = -elements % len(padding)
            if gap:
                views.append(padding[:gap])
            end = part.at + elements + gap
        close_run()
        return steps

    @contextlib.contextmanager
    def _on_devices(self) -> Iterator[None]:
        """Run copies on our own streams, not behind training, and wait for them on leaving."""
        alone = single_threaded(self._devices)
        with _one_at_a_time if alone else contextlib.nullcontext(), self._streams.entered():
            try:
                yield
            finally:
                self._streams.wait()
