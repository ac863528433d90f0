"""Moves values between the user's tensors and flat host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from zswarm.tensors.layout import FlatVector, Span, TensorSlice
from zswarm.tensors.memory import bytes_of, copy_all, is_contiguous_cpu
from zswarm.tensors.scratch_pool import ScratchPool
from zswarm.tensors.tensorset import TensorSet

_UPLOAD_ELEMENTS = 2**20


class _Run(NamedTuple):
    """Consecutive views of contiguous CPU tensors, which one `torch.cat` gathers."""

    at: int
    elements: int
    views: list[Tensor]


class _Writes(NamedTuple):
    """The copies that take the staging into the tensors, planned once."""

    direct: list[tuple[memoryview, memoryview]]  # (target, source)
    indirect: list[tuple[TensorSlice, Tensor]]  # strided, or on a device


class HostCopier:
    """Reads chunks from a `TensorSet` and writes results to it, for `ChunkOps`.

    It holds for one `binding`: `Buffers` makes a new one when a tensor's memory has moved. Reads
    may run on several threads at once. `direct` says that all tensors are contiguous and on the
    CPU.

    Such tensors are reached through flat views that are made once. Strided tensors and those on
    other devices are copied slice by slice, and no view of them is kept, so memory that the user
    frees on a device is really freed.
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
        devices = {tensor.device for tensor in self._tensors if tensor.is_cuda}
        self._streams = {device: torch.cuda.Stream(device) for device in devices}
        self._scratch = ScratchPool(pinned=True) if devices else scratch
        self._reads: dict[Span, list[_Run | TensorSlice]] = {}
        self._writes: _Writes | None = None
        self._bytes: dict[int, memoryview] = {}
        self._targets: dict[Span, list[tuple[memoryview, slice]]] = {}

    def wait_for_caller_stream(self) -> None:
        """Order our copies after the kernels that the calling thread has queued so far."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    def read(self, span: Span) -> Tensor:
        """The span's values with zeros as padding. It may be the user's memory: never write it."""
        steps = self._reads.get(span)
        if steps is None:
            steps = self._reads[span] = self._plan_read(span)
        first = steps[0]
        if len(steps) == 1 and isinstance(first, _Run) and len(first.views) == 1:
            return first.views[0]
        out = self._scratch.take(span.elements, span.vector.dtype)
        with self._own_streams():
            for step in steps:
                if isinstance(step, _Run):
                    run = out if len(steps) == 1 else out[step.at : step.at + step.elements]
                    torch.cat(step.views, out=run)
                    continue
                for box, flat in self._pairs(step, out[step.at :]):
                    flat.copy_(box, non_blocking=box.is_cuda)
        return out

    def write(self, staging: Mapping[FlatVector, Tensor]) -> None:
        """Copy the staging, which must be the same every time, into the tensors."""
        # Plan everything first, so that an error comes before any tensor has been changed.
        if self._writes is None:
            self._writes = self._plan_write(staging)
        copy_all(self._writes.direct)
        if self._writes.indirect:
            with torch.inference_mode():  # the only mode that may write tensors born in it
                for part, source in self._writes.indirect:
                    self._upload(part, source)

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

    def _upload(self, part: TensorSlice, source: Tensor) -> None:
        if self._tensors[part.tensor].is_cuda:
            source = self._scratch.take(len(source), source.dtype).copy_(source)
        with self._own_streams():
            for box, flat in self._pairs(part, source):
                box.copy_(flat, non_blocking=box.is_cuda)

    def _plan_write(self, staging: Mapping[FlatVector, Tensor]) -> _Writes:
        writes = _Writes([], [])
        sources = (
            (tensor, values[at : at + elements])
            for vector, values in staging.items()
            for tensor, _, elements, at in vector.slices(0, vector.length)
        )
        for tensor, source in sources:
            flat, elements = self._flat[tensor], source.numel()
            if flat is None:
                for start in range(0, elements, _UPLOAD_ELEMENTS):
                    stop = min(start + _UPLOAD_ELEMENTS, elements)
                    writes.indirect.append(
                        (TensorSlice(tensor, start, stop, 0), source[start:stop])
                    )
            else:
                writes.direct.append((self._bytes_of(tensor), bytes_of(source)))
        return writes

    def _plan_read(self, span: Span) -> list[_Run | TensorSlice]:
        padding = torch.zeros(span.vector.codec.block, dtype=span.vector.dtype, device="cpu")
        steps: list[_Run | TensorSlice] = []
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
                steps.append(part)
            else:
                views.append(flat if elements == len(flat) else flat[part.start : part.stop])
            gap = -elements % len(padding)
            if gap:
                views.append(padding[:gap])
            end = part.at + elements + gap
        close_run()
        return steps

    def _pairs(self, part: TensorSlice, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the slice's tensor, each with the part of `flat` that corresponds to it."""
        at = 0
        for box in _boxes(self._tensors[part.tensor].data, part.start, part.stop):
            yield box, flat[at : at + box.numel()].view(box.shape)
            at += box.numel()

    def _own_streams(self) -> contextlib.AbstractContextManager[object]:
        """Run copies on our own CUDA streams, not behind training, and wait for them on leaving."""
        if not self._streams:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for device, stream in self._streams.items():
            # Our threads start on device 0, and must not create a context there.
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        return stack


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
