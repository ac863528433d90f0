"""What an averager keeps from round to round for the arithmetic on its tensors."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence

from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.tensors.buffers import Buffers
from zswarm.tensors.chunk_ops import ChunkOps
from zswarm.tensors.codecs import RAW
from zswarm.tensors.error_feedback import ErrorFeedback
from zswarm.tensors.fence import Fence
from zswarm.tensors.layout import Chunks, Span, plan_vectors
from zswarm.tensors.memory import is_contiguous_cpu
from zswarm.tensors.sparse_ops import GatherOps, SparseChunkOps
from zswarm.tensors.tensorset import REDUCTIONS, TensorSet
from zswarm.tensors.top_k import TopK
from zswarm.wire.schema import Schema

__all__ = ["ChunkOps", "Workspace"]

_WARM_UP_ELEMENTS = 2**18


class Workspace:
    """Owns an averager's buffers, and begins a `ChunkOps` for each attempt, one at a time.

    `Averager` makes it, and `RoundExecutor` begins the attempts; `check`, `begin` and `release` are
    safe on any thread. Without a `tensor_set` it serves an auxiliary reducer, and holds no more
    than a few chunks.

    Attributes:
        wire_bytes: The estimated size of all chunks of one contribution.
        dense_bytes: The size of a reduced result if an all-gather can do without one, and else 0.
        in_place: Whether chunks are sent from the tensors themselves, without a copy.
    """

    def __init__(
        self, schema: Schema, tensor_set: TensorSet | None, *, error_feedback: bool = False
    ) -> None:
        if schema.reduction not in REDUCTIONS:
            raise ConfigError(f"the reduction '{schema.reduction}' is unknown here: upgrade zswarm")
        if tensor_set is not None and schema != tensor_set.schema:
            difference = tensor_set.schema.difference(schema)
            raise ConfigError(f"tensors do not fit the schema: {difference}")
        self.schema = schema
        self._has_tensors = tensor_set is not None
        self._vectors = plan_vectors(schema, tensor_set.codecs if tensor_set else {})
        self.wire_bytes = sum(vector.wire_bytes(vector.length) for vector in self._vectors)
        self._sparse = any(isinstance(vector.codec, TopK) for vector in self._vectors)
        self.dense_bytes = 0
        if self._sparse and all(v.codec is RAW or isinstance(v.codec, TopK) for v in self._vectors):
            sizes = (v.result_codec.wire_bytes(v.length, v.codec_dtype) for v in self._vectors)
            self.dense_bytes = sum(sizes)
        # Only a plain mean without compression is quick enough for the I/O thread. float8 is not,
        # as torch converts it one value at a time.
        self._can_inline = schema.reduction == "mean" and all(
            vector.codec is RAW
            and (vector.dtype.itemsize > 1 or not vector.dtype.is_floating_point)
            for vector in self._vectors
        )
        tensors = tensor_set.tensors if tensor_set else ()
        self.in_place = self._can_inline and all(map(is_contiguous_cpu, tensors))
        lossy = [vector for vector in self._vectors if not vector.codec.lossless]
        wanted = error_feedback and self._has_tensors and lossy
        self._feedback = ErrorFeedback(schema, lossy) if wanted else None
        self._buffers = Buffers(self._vectors, tensor_set)
        self._chunks: dict[int, Chunks] = {}
        self._fence = Fence()
        self._lock = threading.Lock()
        self._untouched = True  # until the first begin() or release()
        self._checked = False  # whether check() has run since the last begin()

    def warm_up(self) -> None:
        """Get the staging's pages ahead of the first round, in which all members would wait for it.

        It takes a while, so call it off the I/O thread. It stops at `begin` or `release`.
        """
        for vector in self._vectors if self._has_tensors else ():
            for start in range(0, vector.length, _WARM_UP_ELEMENTS):
                with self._lock:
                    if not self._untouched:
                        return
                    self._buffers.allocate_staging()
                    stop = min(start + _WARM_UP_ELEMENTS, vector.length)
                    self._buffers.slot(Span(vector, start, stop))
                time.sleep(0)  # it held the GIL and the lock

    def undo_warm_up(self) -> None:
        """Free what `warm_up` has got, unless a round has begun since."""
        with self._lock:
            if self._untouched:
                self._untouched = False
                self._buffers.free_staging()

    def check(self) -> None:
        """Call this at the start of a step, on the thread whose stream fills the tensors.

        Raises ConfigError if a tensor's shape or dtype has changed.
        """
        if self._has_tensors:
            with self._lock:
                self._buffers.rebind()
                self._checked = True

    def begin(
        self,
        chunk_elements: int,
        weights: Sequence[float],
        own: int | None,
        all_gather: bool = False,
    ) -> ChunkOps:
        """End the previous attempt, waiting for its running calls, and start another.

        `weights` has an entry for each contributor in member order. `own` is our place there, or
        None if we only reduce.
        """
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise ConfigError("weights must be finite and not negative, and one must be positive")
        if own is not None and not (self._has_tensors and 0 <= own < len(weights)):
            raise ConfigError(f"own is {own}, but this peer is not that contributor")
        if all_gather and not self.dense_bytes:
            raise ConfigError("an all-gather was planned for chunks that are not sparse")
        kind = GatherOps if all_gather else SparseChunkOps if self._sparse else ChunkOps
        with self._lock:
            self._untouched = False
            if chunk_elements not in self._chunks:
                self._chunks[chunk_elements] = Chunks(self._vectors, chunk_elements)
            self._fence.close()  # first: calls of the last attempt may still use the buffers
            self._fence = Fence()
            if self._buffers.lent_slots:  # a late result of that attempt must not land in this one
                self._buffers.release()
            if own is not None:
                self._buffers.rebind(quick=self._checked)
                self._checked = False
                self._buffers.allocate_staging()
                if self._feedback is not None:
                    self._feedback.prepare()
            return kind(
                self.schema,
                self._chunks[chunk_elements],
                self._buffers,
                self._feedback,
                self._fence,
                weights=weights,
                own=own,
                inline=self._can_inline and (own is None or self._buffers.copier.direct),
            )

    def release(self) -> None:
        """End the current attempt and free all but the residual. `begin` still works afterwards."""
        with self._lock:
            self._untouched = False
            self._fence.close()
            self._buffers.release()
            self._chunks.clear()
            if self._feedback is not None:
                self._feedback.release()

    def residual(self) -> list[Tensor] | None:
        """A copy of what error feedback still owes, or None if it keeps nothing.

        There is one tensor for each of the schema's; it is empty where nothing is ever lost.
        """
        return None if self._feedback is None else self._feedback.export()

    def set_residual(self, residual: Sequence[Tensor] | None) -> None:
        """Restore what residual() gave, or clear it. Has no effect without error feedback."""
        if self._feedback is not None:
            self._feedback.load(residual)
