"""Error feedback: what a lossy codec dropped in one round is sent in the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.tensors.layout import FlatVector, Span
from zswarm.tensors.memory import allocate
from zswarm.wire.schema import Schema


class ErrorFeedback:
    """The residual, or accumulated encoding error, of each lossy flat vector of a `Workspace`.

    `ChunkOps` records an attempt's errors in a second buffer, and only `commit` makes them the
    residual. So an attempt that fails changes nothing. Calls for different spans may run at once.
    """

    def __init__(self, schema: Schema, vectors: list[FlatVector]) -> None:
        self._schema = schema
        self._residual = {
            vector: allocate(vector.length, vector.working_dtype) for vector in vectors
        }
        self._next_residual: dict[FlatVector, Tensor] = {}

    def prepare(self) -> None:
        """Allocate the second buffer, before an attempt."""
        if not self._next_residual:
            self._next_residual = {
                vector: allocate(vector.length, vector.working_dtype) for vector in self._residual
            }

    def release(self) -> None:
        self._next_residual = {}

    def correct(self, span: Span, values: Tensor, out: Tensor) -> Tensor:
        """Finite values plus their residual, which must not tip them over to infinity."""
        largest = torch.finfo(out.dtype).max
        residual = self._residual[span.vector][span.start : span.stop]
        return torch.add(values, residual, out=out).clamp_(-largest, largest)

    def record_error(self, span: Span, exact: Tensor, decoded: Tensor, factor: float = 1.0) -> None:
        """Set the span's next residual to `factor` times what the codec lost."""
        error = torch.sub(exact, decoded, out=self.next_residual(span))
        if factor != 1:
            error.mul_(factor).nan_to_num_()

    def next_residual(self, span: Span) -> Tensor:
        """Where the span's next residual goes, for a caller that computes it in place."""
        return self._next_residual[span.vector][span.start : span.stop]

    def commit(self, spans: Iterable[Span]) -> None:
        for vector, start, stop in spans:
            self._residual[vector][start:stop].copy_(self._next_residual[vector][start:stop])

    def export(self) -> list[Tensor]:
        """A copy of the residual, with one tensor for each of the schema's."""
        tensors = [torch.zeros(0, device="cpu") for _ in self._schema.entries]
        for index, view in self._views():
            tensors[index] = view.clone()
        return tensors

    def load(self, tensors: Sequence[Tensor] | None) -> None:
        """Restore what `export` gave, or clear the residual. A `ConfigError` changes nothing."""
        if tensors is not None:
            self._check(tensors)
        for index, view in self._views():
            if tensors is None or not tensors[index].numel():
                view.zero_()
            else:
                view.copy_(tensors[index].detach())

    def _check(self, tensors: Sequence[Tensor]) -> None:
        entries = self._schema.entries
        if not isinstance(tensors, list | tuple) or len(tensors) != len(entries):
            raise ConfigError(f"the residual must be a list of {len(entries)} tensors")
        for entry, tensor in zip(entries, tensors, strict=True):
            fits = isinstance(tensor, Tensor) and tensor.shape in (entry.shape, (0,))
            if not fits or not tensor.isfinite().all():
                raise ConfigError(
                    f"the residual of {self._schema.label(entry)} must be a finite tensor "
                    f"of shape {entry.shape}"
                )

    def _views(self) -> Iterator[tuple[int, Tensor]]:
        for vector, residual in self._residual.items():
            for part in vector.slices(0, vector.length):
                shape = self._schema.entries[part.tensor].shape
                yield part.tensor, residual[part.at : part.at + part.stop].view(shape)
