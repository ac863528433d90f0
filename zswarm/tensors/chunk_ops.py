"""The arithmetic of one attempt at a round: encode, reduce and stage chunks, then commit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zswarm.tensors.buffers import Buffers
from zswarm.tensors.codecs import BUILT_IN, RAW, Codec, expect_length
from zswarm.tensors.error_feedback import ErrorFeedback
from zswarm.tensors.errors import BadPayload, NonFinite
from zswarm.tensors.fence import Fence
from zswarm.tensors.layout import Chunks, Span
from zswarm.tensors.memory import bytes_of, tensor_over
from zswarm.tensors.outliers import OutlierDetector
from zswarm.tensors.reduction import ROBUST, all_finite, running_mean, safe_mean
from zswarm.wire.base import Payload
from zswarm.wire.schema import Schema

# A reducer with a tiny weight would have to resend the mean's error many times over, which would
# swamp the next round if its weight then grew.
_MAX_FEEDBACK_GAIN = 16


class ChunkOps:
    """One attempt's arithmetic, from `Workspace.begin`. Only `commit` writes the user's tensors.

    `RoundExecutor` calls it on the I/O thread if it is `inline`, and otherwise on a pool, where
    calls for different chunks may run at once. Once the workspace has begun another attempt or has
    been released, they raise `Superseded`. Bad data raises `NonFinite` or `BadPayload`, which name
    the contributor.

    Attributes:
        sizes: The estimated wire bytes of each chunk, the same on all peers.
        inline: Whether all calls are quick enough for the I/O thread.
        keeps_results: Whether results can stay where they arrived until the commit, which saves
            copying them into the staging.
    """

    def __init__(
        self,
        schema: Schema,
        chunks: Chunks,
        buffers: Buffers,
        feedback: ErrorFeedback | None,
        fence: Fence,
        *,
        weights: Sequence[float],
        own: int | None,
        inline: bool,
    ) -> None:
        self.sizes = chunks.sizes
        self.inline = inline
        self.keeps_results = inline and own is not None  # `inline` implies no compression
        self._schema = schema
        self._chunks = chunks
        self._buffers = buffers
        self._feedback = feedback
        self._fence = fence
        self._own = own
        # The contributors whose values count, and their weights, scaled so that no sum overflows.
        self._counted = [index for index, weight in enumerate(weights) if weight > 0]
        heaviest = max(weights)
        self._weights = [float(weights[index] / heaviest) for index in self._counted]
        # Fewer than three have no majority to side with.
        self._robust = ROBUST.get(schema.reduction) if len(self._counted) >= 3 else None
        self._outliers = OutlierDetector(len(self._counted))
        self._staged: set[int] = set()
        self._awaited: set[int] = set()  # sent to a reducer, and no result has begun to arrive
        self._residual_spans: set[Span] = set()
        self._kept: dict[Span, memoryview] = {}  # results that lie outside the staging

    def encode(self, chunk: int) -> Payload:
        """Our contribution to a chunk, as a payload. It may consist of the user's memory.

        With a lossless codec it is not checked for NaN here, as the reducer finds that anyway.
        """
        span = self._chunks.span(chunk)
        codec = span.vector.codec
        with self._fence:
            if codec is RAW and span.vector.dtype is not torch.bool:
                self._awaited.add(chunk)
                if (scattered := self._buffers.copier.scattered(span)) is not None:
                    return scattered
            if codec.lossless:
                return codec.encode(self._buffers.copier.read(span))
            values = self._contribution(span)
            payload = codec.encode(values)
            if self._feedback is not None and self._own in self._counted:
                self._record_error(self._feedback, span, values, payload)
                self._residual_spans.add(span)
            return payload

    def reduce(
        self, chunk: int, payloads: Sequence[Payload | None], room: memoryview | None = None
    ) -> Payload:
        """Combine the contributors' payloads, stage the result and return its one encoding.

        `payloads` is in member order, with None for our own. With `keeps_results`, `room` may
        give a buffer of `sizes[chunk]` bytes to hold the result in place of the staging.
        """
        span = self._chunks.span(chunk)
        vector = span.vector
        with self._fence:
            if room is not None and self.keeps_results:
                self._fill(span, payloads, torch.frombuffer(room, dtype=vector.dtype))
                result = self._keep(span, room)
            elif vector.codec.lossless:
                result = self._reduce_lossless(span, payloads)
            else:
                result = self._reduce_lossy(span, payloads)
            self._staged.add(chunk)
            return result

    def lend_slot(self, chunk: int, nbytes: int) -> memoryview | None:
        """The staging of an uncompressed chunk, for its result to be received into. Only once.

        It counts as staged when that very view comes back to `store`. If it never does, the next
        attempt gets a new staging.
        """
        if chunk not in self._awaited:
            return None
        span = self._chunks.span(chunk)
        with self._fence:
            if len(slot := self._buffers.slot_bytes(span)) != nbytes:
                return None
            self._awaited.discard(chunk)
            self._buffers.lent_slots[span] = slot
            return slot

    def store(self, chunk: int, payload: Payload, *, keep: bool = False) -> None:
        """Stage another reducer's result. `keep` allows holding on to it in place of a copy."""
        span = self._chunks.span(chunk)
        vector = span.vector
        with self._fence:
            if self._own is None:
                return
            self._staged.discard(chunk)
            self._awaited.discard(chunk)
            self._kept.pop(span, None)
            if (lent := self._buffers.lent_slots.get(span)) is not None:
                if payload is not lent:
                    raise BadPayload(None, "a result that came twice")
                del self._buffers.lent_slots[span]
            elif vector.codec is not RAW or vector.dtype is torch.bool:
                self._stage(span, payload)
            elif keep and self.keeps_results:
                self._keep(span, payload)
            else:
                slot = self._buffers.slot_bytes(span)
                slot[:] = _sized(payload, len(slot), None)
            self._staged.add(chunk)

    def commit(self) -> None:
        """Copy the staged result into the user's tensors: all of it, or after an error none."""
        with self._fence:
            if self._own is None:
                return
            # Read before the count. drop_kept_results() on another thread clears the count first,
            # so a full count proves that these are still all the kept results.
            kept = self._kept
            if len(self._staged) < len(self.sizes):
                raise RuntimeError(f"commit() with {len(self._staged)} of {len(self.sizes)} chunks")
            self.drop_kept_results()
            self._buffers.rebind(quick=True)
            try:
                self._apply(kept)
            except (KeyboardInterrupt, SystemExit):
                self._apply(kept)  # a signal must not leave a mix, and applying twice is harmless
                raise

    def drop_kept_results(self) -> None:
        """Free the results that were kept outside the staging. No commit is possible afterwards."""
        if self._kept:
            self._staged.clear()
            self._kept = {}

    def outliers(self) -> dict[int, float]:
        """Contributors whose values, where we reduced, were over ten times the median one's."""
        return self._outliers.outliers()

    def nonfinite_name(self, chunk: int) -> str | None:
        """The name of our first tensor that holds NaN or infinity within this chunk."""
        span = self._chunks.span(chunk)
        if self._own is None or not span.vector.dtype.is_floating_point:
            return None
        with self._fence:
            values = self._to_working_dtype(span, self._buffers.copier.read(span))
            for part in span.vector.slices(span.start, span.stop):
                if not all_finite(values[part.at : part.at + part.stop - part.start]):
                    return self._schema.entries[part.tensor].name
        return None

    def _record_error(
        self, feedback: ErrorFeedback, span: Span, values: Tensor, payload: Payload
    ) -> None:
        feedback.record_error(
            span, values, self._decode(span, span.vector.codec, payload, self._own)
        )

    def _keep(self, span: Span, payload: Payload) -> memoryview:
        view = self._kept[span] = _sized(payload, span.elements * span.vector.dtype.itemsize, None)
        self._buffers.free_slot(span)
        return view

    def _apply(self, kept: dict[Span, memoryview]) -> None:
        copier = self._buffers.copier
        if kept and copier.direct:
            spans = map(self._chunks.span, range(len(self.sizes)))
            copier.write_spans(
                {span: kept.get(span) or self._buffers.slot_bytes(span) for span in spans}
            )
        else:
            for span, view in kept.items():  # a tensor has moved since the attempt began
                self._buffers.slot_bytes(span)[:] = view
            copier.write(self._buffers.staging)
        if self._feedback is not None:
            self._feedback.commit(self._residual_spans)

    def _fill(self, span: Span, payloads: Sequence[Payload | None], out: Tensor) -> None:
        """Write the reduced values of a lossless chunk into `out`.

        Integers and bools have no mean, so they take the first counted contributor's values.
        """
        vector = span.vector
        if not vector.dtype.is_floating_point:
            rows = self._rows(span, payloads)
            out.copy_(next(rows))
            for _ in rows:  # the others' are not used, but their bad bytes are reported
                pass
        elif vector.dtype is vector.working_dtype:
            self._combine(span, payloads, out)
        else:
            out.copy_(self._combine(span, payloads, self._scratch(span)))

    def _reduce_lossless(self, span: Span, payloads: Sequence[Payload | None]) -> Payload:
        vector, out = span.vector, self._slot(span)
        self._fill(span, payloads, out)
        if vector.codec is RAW and self._own is not None:
            return self._buffers.slot_bytes(span)
        result = vector.codec.encode(out)
        if self._own is not None and vector.codec.name not in BUILT_IN:
            self._stage(span, result)  # peers agree even if the codec is not as lossless as it says
        return result

    def _reduce_lossy(self, span: Span, payloads: Sequence[Payload | None]) -> Payload:
        mean = self._combine(span, payloads, self._scratch(span))
        result = span.vector.codec.encode(mean)
        if self._own is None:
            return result
        decoded = self._stage(span, result)
        if self._feedback is not None and self._own in self._counted:
            self._feedback.record_error(span, mean, decoded, self._feedback_gain(self._own))
            self._residual_spans.add(span)
        return result

    def _feedback_gain(self, own: int) -> float:
        """How much of the mean's error we must contribute for the next mean to get it once."""
        if self._robust is not None:
            return 1.0  # more would look like an outlier, and be cut off
        total, ours = sum(self._weights), self._weights[self._counted.index(own)]
        return total / max(ours, total / max(_MAX_FEEDBACK_GAIN, 2 * len(self._weights)))

    def _combine(self, span: Span, payloads: Sequence[Payload | None], out: Tensor) -> Tensor:
        samples: dict[int, Any] = {}
        rows = self._rows(span, payloads)
        if self._outliers.wants_chunk():
            rows = self._sampling(rows, samples)
        if self._robust is not None:
            self._robust(list(self._checking(rows)), self._weights, out)
        else:
            running_mean(rows, self._weights, out)
            if not all_finite(out):
                safe_mean(self._checking(self._rows(span, payloads)), self._weights, out)
        if samples:
            self._outliers.add(samples)
        return out

    def _rows(self, span: Span, payloads: Sequence[Payload | None]) -> Iterator[Tensor]:
        """Each counted contributor's values, in the working dtype and only to be read."""
        for index in self._counted:
            if index == self._own and payloads[index] is None:
                yield self._contribution(span)
            elif span.vector.codec is RAW and span.vector.dtype is not torch.bool:
                view = _sized(payloads[index], span.elements * span.vector.dtype.itemsize, index)
                yield self._to_working_dtype(span, tensor_over(view, span.vector.dtype))
            else:
                yield self._to_working_dtype(
                    span, self._decode(span, span.vector.codec, payloads[index], index)
                )

    def _sampling(self, rows: Iterator[Tensor], samples: dict[int, Any]) -> Iterator[Tensor]:
        for index, row in zip(self._counted, rows, strict=True):
            yield row
            samples[index] = OutlierDetector.sample(row)  # by now the row is in the cache

    def _checking(self, rows: Iterator[Tensor]) -> Iterator[Tensor]:
        for index, row in zip(self._counted, rows, strict=True):
            if not all_finite(row):
                raise NonFinite(index)
            yield row

    def _contribution(self, span: Span) -> Tensor:
        """Our own values in the working dtype, with error feedback added."""
        values = self._to_working_dtype(span, self._buffers.copier.read(span))
        if span.vector.codec.lossless:
            return values
        if not all_finite(values):
            raise NonFinite(self._own)
        if self._feedback is None:
            return values
        return self._feedback.correct(span, values, self._scratch(span))

    def _stage(self, span: Span, payload: Payload) -> Tensor:
        """Decode a result into its slot, and return it as the codec gave it."""
        vector, slot = span.vector, self._slot(span)
        decoded = self._decode(
            span,
            vector.result_codec,
            payload,
            None,
            slot if vector.codec_dtype is vector.dtype else None,
        )
        if not vector.codec.lossless and not all_finite(decoded):
            raise BadPayload(
                None, f"a '{vector.codec.name}' result that decodes to NaN or infinity"
            )
        if decoded is not slot:
            largest = torch.finfo(vector.dtype).max  # the codec's error must not overflow float16
            slot.copy_(decoded.clamp_(-largest, largest))
        return decoded

    def _decode(
        self,
        span: Span,
        codec: Codec,
        payload: Payload,
        index: int | None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = self._buffers.scratch.take(span.elements, span.vector.codec_dtype)
        try:
            codec.decode(as_bytes(payload, index), out)
        except ValueError as error:
            raise BadPayload(index, str(error)) from None
        if out.dtype is torch.bool and bytes(bytes_of(out)).translate(None, b"\0\1"):
            raise BadPayload(index, "a bool that is neither 0 nor 1")
        return out

    def _to_working_dtype(self, span: Span, values: Tensor) -> Tensor:
        return (
            values
            if values.dtype is span.vector.working_dtype
            else self._scratch(span).copy_(values)
        )

    def _scratch(self, span: Span) -> Tensor:
        return self._buffers.scratch.take(span.elements, span.vector.working_dtype)

    def _slot(self, span: Span) -> Tensor:
        """Where the span's result goes."""
        if self._own is None:
            return self._buffers.scratch.take(span.elements, span.vector.dtype)
        return self._buffers.slot(span)


def as_bytes(payload: Payload, index: int | None) -> memoryview:
    try:
        return memoryview(payload).cast("B")
    except TypeError:
        raise BadPayload(index, "a chunk without bytes") from None


def _sized(payload: Payload, nbytes: int, index: int | None) -> memoryview:
    view = as_bytes(payload, index)
    try:
        expect_length(view, nbytes)
    except ValueError as error:
        raise BadPayload(index, str(error)) from None
    return view
