"""The arithmetic of an attempt at a round whose chunks are sparse."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from zswarm.tensors import exact_mean, two_bit
from zswarm.tensors.chunk_ops import ChunkOps, as_bytes
from zswarm.tensors.error_feedback import ErrorFeedback
from zswarm.tensors.errors import BadPayload
from zswarm.tensors.layout import Span
from zswarm.tensors.top_k import SparseChunk, TopK
from zswarm.wire.base import Payload


class SparseChunkOps(ChunkOps):
    """For scatter-reduce: sparse contributions, and their mean as a dense result in int8.

    Vectors with another codec are reduced as usual.
    """

    def reduce(
        self, chunk: int, payloads: Sequence[Payload | None], room: memoryview | None = None
    ) -> Payload:
        span = self._chunks.span(chunk)
        if not isinstance(span.vector.codec, TopK):
            return super().reduce(chunk, payloads, room)
        if self._own is not None and self._own in self._counted:
            payloads = [*payloads[: self._own], self.encode(chunk), *payloads[self._own + 1 :]]
        with self._fence:
            mean = self._sparse_mean(span, span.vector.codec, payloads)
            result = span.vector.result_codec.encode(mean.to(span.vector.working_dtype))
            if self._own is not None:
                self._stage(span, result)
            self._staged.add(chunk)
            return result

    def _record_error(
        self, feedback: ErrorFeedback, span: Span, values: Tensor, payload: Payload
    ) -> None:
        if not isinstance(codec := span.vector.codec, TopK):
            super()._record_error(feedback, span, values, payload)
            return
        # One pass over the values. Only the few that were sent need a second look.
        sent, error = codec.unpack(payload, span.elements), feedback.next_residual(span)
        torch.mul(values, codec.error_decay, out=error)
        rest = values.numpy()[sent.indices] - two_bit.look_up(sent.levels, sent.codes)
        error.numpy()[sent.indices] = rest * codec.error_decay

    def _sparse_mean(self, span: Span, codec: TopK, payloads: Sequence[Payload | None]) -> Tensor:
        chunks: list[SparseChunk] = []
        for index in self._counted:
            try:
                chunks.append(codec.unpack(as_bytes(payloads[index], index), span.elements))
            except ValueError as error:
                raise BadPayload(index, str(error)) from None
        if self._outliers.wants_chunk():
            values = (two_bit.look_up(chunk.levels, chunk.codes).ravel() for chunk in chunks)
            self._outliers.add(dict(zip(self._counted, values, strict=True)))
        mean = self._buffers.scratch.take(span.elements, torch.float32)
        exact_mean.sparse_mean(chunks, self._weights, mean, clip=self._robust is not None)
        return mean


class GatherOps(SparseChunkOps):
    """For all-gather: this peer reduces every chunk, and must get the same bits as all others.

    Each vector is sparse or uncompressed.
    """

    def encode(self, chunk: int) -> Payload:
        """A copy. Others may commit with it after this peer has given up and moved on."""
        payload = bytes(super().encode(chunk))
        self._awaited.discard(chunk)  # no result will come
        return payload

    def reduce(
        self, chunk: int, payloads: Sequence[Payload | None], room: memoryview | None = None
    ) -> Payload:
        """Stage the mean. `payloads` has our own too, and nothing is returned."""
        span = self._chunks.span(chunk)
        vector = span.vector
        with self._fence:
            if isinstance(vector.codec, TopK):
                mean = self._sparse_mean(span, vector.codec, payloads)
                if vector.dtype.itemsize < 4:
                    mean.clamp_(-torch.finfo(vector.dtype).max, torch.finfo(vector.dtype).max)
                self._slot(span).copy_(mean)
            elif vector.dtype.is_floating_point:
                rows = self._checking(self._rows(span, payloads))
                exact_mean.dense_mean(rows, self._weights, self._slot(span))
            else:
                self._fill(span, payloads, self._slot(span))
            self._staged.add(chunk)
        return None
