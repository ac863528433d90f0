"""Moves values between the user's tensors and flat host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zswarm.tensors.layout import Lane, Piece, Span
from zswarm.tensors.memory import Scratch
from zswarm.tensors.tensorset import TensorSet

_UPLOAD_ELEMENTS = 2**20


class _Run(NamedTuple):
    """Neighbours in contiguous CPU memory, which one call of torch moves together."""

    at: int
    elements: int
    views: list[Tensor]
    sizes: list[int]


class Access:
    """Reads and writes a TensorSet, for as long as its binding stays the same.

    Contiguous CPU tensors are reached through flat views that are made once. Strided tensors and
    those on other devices are copied piece by piece, and no view of them is kept, so memory that
    the user frees on a device is really freed.
    """

    def __init__(self, tensor_set: TensorSet, scratch: Scratch) -> None:
        self.binding = tensor_set.binding
        self._tensors = tensor_set.tensors
        # `.data` has a version counter of its own, so writes leave a pending backward() working.
        self._flat = [
            tensor.data.view(-1) if tensor.is_cpu and tensor.is_contiguous() else None
            for tensor in self._tensors
        ]
        self.direct = all(flat is not None for flat in self._flat)
        devices = {tensor.device for tensor in self._tensors if tensor.is_cuda}
        self._streams: dict[torch.device, Any] = {
            device: torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            for device in devices
        }
        self._scratch = Scratch(pinned=True) if devices else scratch
        self._reads: dict[Span, list[_Run | Piece]] = {}
        self._writes: dict[Lane, list[_Run | Piece]] = {}

    def follow_caller(self) -> None:
        """Order our copies after the kernels that the calling thread has queued so far."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    def read(self, span: Span) -> Tensor:
        """The span's values with zeros as padding. It may be the user's memory: never write it."""
        steps = self._reads.get(span)
        if steps is None:
            steps = self._reads[span] = self._plan(span)
        first = steps[0]
        if len(steps) == 1 and isinstance(first, _Run) and len(first.views) == 1:
            return first.views[0]
        out = self._scratch.take(span.elements, span.lane.dtype)
        with self._own_streams():
            for step in steps:
                if isinstance(step, _Run):
                    torch.cat(step.views, out=out[step.at : step.at + step.elements])
                    continue
                for box, flat in self._pairs(step, out[step.at :]):
                    flat.copy_(box, non_blocking=box.is_cuda)
        return out

    def write(self, lane: Lane, values: Tensor) -> None:
        """Copy a whole lane into the tensors. Needs inference mode, as they may be born in it."""
        steps = self._writes.get(lane)
        if steps is None:
            steps = self._writes[lane] = self._plan(Span(lane, 0, lane.length))
        for step in steps:
            if isinstance(step, _Run):
                source = values[step.at : step.at + step.elements]
                torch.split_with_sizes_copy(source, step.sizes, out=step.views)
                continue
            for start in range(step.start, step.stop, _UPLOAD_ELEMENTS):
                stop = min(start + _UPLOAD_ELEMENTS, step.stop)
                source = values[step.at + start : step.at + stop]
                if self._tensors[step.tensor].is_cuda:
                    source = self._scratch.take(stop - start, lane.dtype).copy_(source)
                with self._own_streams():
                    for box, flat in self._pairs(Piece(step.tensor, start, stop, 0), source):
                        box.copy_(flat, non_blocking=box.is_cuda)

    def _plan(self, span: Span) -> list[_Run | Piece]:
        # Padding is read from these zeros or written over them, so each plan has its own.
        padding = torch.zeros(span.lane.codec.block, dtype=span.lane.dtype, device="cpu")
        steps: list[_Run | Piece] = []
        views: list[Tensor] = []
        end = 0

        def close_run() -> None:
            if views:
                sizes = [len(view) for view in views]
                steps.append(_Run(end - sum(sizes), sum(sizes), views.copy(), sizes))
                views.clear()

        for piece in span.lane.pieces(span.start, span.stop):
            flat, elements = self._flat[piece.tensor], piece.stop - piece.start
            if flat is None:
                close_run()
                steps.append(piece)
            else:
                views.append(flat if elements == len(flat) else flat[piece.start : piece.stop])
            gap = -elements % len(padding)
            if gap:
                views.append(padding[:gap])
            end = piece.at + elements + gap
        close_run()
        return steps

    def _pairs(self, piece: Piece, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the piece's tensor, each with the part of `flat` that corresponds to it."""
        at = 0
        for box in _boxes(self._tensors[piece.tensor].data, piece.start, piece.stop):
            yield box, flat[at : at + box.numel()].view(box.shape)
            at += box.numel()

    def _own_streams(self) -> contextlib.AbstractContextManager[object]:
        """Copies inside do not queue behind training, and have ended on leaving."""
        if not self._streams:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for stream in self._streams.values():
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
