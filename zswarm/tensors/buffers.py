"""The staging and scratch memory that an averager reuses from round to round."""

from __future__ import annotations

from torch import Tensor

from zswarm.tensors.host_copy import HostCopier
from zswarm.tensors.layout import FlatVector, Span
from zswarm.tensors.memory import Pages, bytes_of
from zswarm.tensors.scratch_pool import ScratchPool
from zswarm.tensors.tensorset import TensorSet


class Buffers:
    """Owned by a `Workspace`, and used by its current `ChunkOps`. Memory is made on first use.

    Attributes:
        staging: A copy of each flat vector, where a round's result collects until it is committed.
        lent_slots: The parts of the staging that the network may still be writing.
        scratch: Short-lived buffers of a chunk's size.
    """

    def __init__(self, vectors: list[FlatVector], tensor_set: TensorSet | None) -> None:
        self._vectors = vectors
        self._tensor_set = tensor_set
        self.release()

    def release(self) -> None:
        """Drop all memory. A payload that the network still holds keeps its own part alive."""
        self.scratch = ScratchPool()
        self._copier: HostCopier | None = None
        self.free_staging()

    def free_staging(self) -> None:
        """Only before a commit: the copier plans its writes once, for one staging."""
        self._pages: dict[FlatVector, Pages] = {}
        self.staging: dict[FlatVector, Tensor] = {}
        self._staging_bytes: dict[FlatVector, memoryview] = {}
        self.lent_slots: dict[Span, memoryview] = {}
        self._slots: dict[Span, Tensor] = {}

    def allocate_staging(self) -> None:
        if not self.staging:
            self._pages = {vector: Pages(vector.length, vector.dtype) for vector in self._vectors}
            self.staging = {vector: pages.tensor for vector, pages in self._pages.items()}
            self._staging_bytes = {vector: bytes_of(flat) for vector, flat in self.staging.items()}

    def slot(self, span: Span) -> Tensor:
        """The span's part of the staging."""
        slot = self._slots.get(span)
        if slot is None:
            self._pages[span.vector].fetch(span.start, span.stop)
            slot = self._slots[span] = self.staging[span.vector][span.start : span.stop]
        return slot

    def slot_bytes(self, span: Span) -> memoryview:
        """The same as bytes."""
        self.slot(span)
        size = span.vector.dtype.itemsize
        return self._staging_bytes[span.vector][span.start * size : span.stop * size]

    def free_slot(self, span: Span) -> None:
        """Give back the span's pages of the staging, because its result is kept elsewhere."""
        self._pages[span.vector].discard(span.start, span.stop)

    @property
    def copier(self) -> HostCopier:
        if self._copier is None:
            raise RuntimeError("an auxiliary reducer has no tensors to read or write")
        return self._copier

    def rebind(self, *, quick: bool = False) -> None:
        """Point `copier` at where the user's tensors are now. See `TensorSet.refresh` for `quick`.

        Its copies will also wait for the kernels that the calling thread has queued.
        """
        if self._tensor_set is None:
            return
        self._tensor_set.refresh(quick=quick)
        if self._copier is None or self._copier.binding != self._tensor_set.binding:
            self._copier = HostCopier(self._tensor_set, self.scratch)
        self._copier.wait_for_caller_stream()
