"""Large-batch training that sends each gradient matrix as two thin factors, as PowerSGD does.

All peers hold two orthonormal bases for a matrix M: A over its rows, and B over its columns. They
average P = M B and Q = M' A, and apply what those two tell of the mean:

    P B' + A (Q' - A' P B')

P and Q, made orthonormal, are the next bases, which is one step of power iteration. PowerSGD
computes Q from the new P instead, and so needs a second round. With one round the whole step is a
mean, so stages, shards and the replay of a joiner need nothing more.

What a peer's factors miss of its own gradient is added to its next one. So the bases turn to where
most of that error has piled up, and a direction is sent several steps late. That does most harm
along a layer's strongest input, where the loss is most curved. Above rank 1, B's first column
therefore follows the long-run top direction of the gradients, which is then never late.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zswarm.optim.algorithms.device_mean import Home
from zswarm.optim.algorithms.large_batch import LargeBatch
from zswarm.optim.state import checkpoint, tensor_views
from zswarm.optim.state.flat_buffer import BufferSlot, FlatBuffer
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.step_due import CompressedBatch
from zswarm.protocol.training.tasks import Update
from zswarm.wire.training import History, RoundMetadata

_BLOCK_ELEMENTS = 1 << 16  # of a matrix that are rebuilt at a time, to stay in the cache
_TURN = 0.05  # the share by which a step moves B's first column


@dataclass(slots=True)
class _Matrix:
    """One compressed parameter. Its bases and factors are held with a row for each rank.

    Attributes:
        bases: A and B.
        error: What has not been sent, times the samples that it stands for. Made on first use.
        sent: This peer's P and Q, side by side, in the round that was prepared last.
    """

    shape: tuple[int, int]
    bases: list[Tensor]
    error: Tensor | None = None
    sent: Tensor | None = None

    def project(self, values: Tensor) -> Tensor:
        """P and Q, side by side."""
        (a, b), matrix = self.bases, values.view(self.shape)
        return torch.cat([b @ matrix.T, a @ matrix], dim=1)

    def product(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The left and the right of the `expand` that rebuilds the matrix from P and Q."""
        (a, b), (p, q) = self.bases, factors.split_with_sizes(self.shape, dim=1)
        expand(inner_products(p, a), b, in_both := torch.empty_like(b))
        return torch.cat([p, a]), torch.cat([b, q - in_both])

    def rebuild(self, factors: Tensor, out: Tensor) -> None:
        """Write the matrix that the group's P and Q stand for, and go on to the next bases."""
        left, right = self.product(factors)
        expand(left, right, out.view(self.shape))
        p, q = factors.split_with_sizes(self.shape, dim=1)
        a = orthonormal(p)
        if len(q) > 1:
            expand(inner_products(left, a[:1]), right, top := torch.empty_like(q[:1]))
            q = torch.cat([self.bases[1][:1] * (1 - _TURN) + orthonormal(top) * _TURN, q[1:]])
        self.bases = [a, orthonormal(q)]


class LowRank(LargeBatch):
    """Vectors, small matrices and the model's buffers travel whole."""

    def __init__(
        self, replica: Replica, target: int, max_grad_norm: float | None, home: Home, rank: int
    ) -> None:
        super().__init__(replica, target, max_grad_norm, home)
        self.rule = CompressedBatch(target, self.rule.drift_tolerance)
        self._rank = rank
        self._matrices: dict[int, _Matrix] = {}
        slots = list(self._buffer.slots)
        for index, slot in enumerate(slots[: self._count]):
            shape = (slot.shape[0], slot.shape[1:].numel()) if len(slot.shape) > 1 else (0, 0)
            if 0 < rank * sum(shape) <= math.prod(shape) // 2:
                bases = [orthonormal(torch.zeros(rank, n, dtype=slot.dtype)) for n in shape]
                self._matrices[index] = _Matrix(shape, bases)
                slots[index] = BufferSlot(slot.name, torch.Size((rank, sum(shape))), slot.dtype)
        self._factors = FlatBuffer(slots)
        self.buffers = [self._factors, self._buffer]
        self._first_bases = {index: matrix.bases for index, matrix in self._matrices.items()}

    def settings(self) -> dict[str, object]:
        return {**super().settings(), "low_rank": self._rank}

    def prepare_round(
        self, tip: History, contribute: bool, training_goes_on: bool
    ) -> RoundMetadata:
        own = super().prepare_round(tip, contribute, training_goes_on)
        for earlier in self._matrices.values():
            earlier.sent = None
        if tip.drifted:
            return own
        pairs = zip(self._factors.views, self._buffer.views, strict=True)
        for index, (out, mean) in enumerate(pairs):
            if (matrix := self._matrices.get(index)) is None:
                out.copy_(mean)
            elif own.samples and self._used[index]:
                matrix.sent = matrix.project(mean)
                if matrix.error is not None:
                    matrix.sent += matrix.project(matrix.error) / own.samples
                out.copy_(matrix.sent)
            else:
                out.zero_()
        return own

    def staged_norm(self, tip: History, samples: int) -> float:
        """Of the gradient. The factors carry earlier errors too, which can dwarf a small batch."""
        return self._buffer.parameter_norm()

    def commit(self) -> None:
        for index, matrix in self._matrices.items():
            if matrix.sent is not None:
                mean, (left, right) = self._buffer.views[index], matrix.product(matrix.sent)
                matrix.error = torch.zeros_like(mean) if matrix.error is None else matrix.error
                matrix.error.add_(mean, alpha=self._samples)
                matrix.error.view(matrix.shape).addmm_(left.T, right, alpha=-self._samples)
                matrix.sent = None
        super().commit()

    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Any) -> None:
        if update.parent.drifted:
            super().apply(update, flats, receipt)
            return
        self._settle()  # a device may still be copying into the accumulator
        self.discard()
        pairs = zip(self._factors.views_of(flats), self._buffer.views, strict=True)
        for index, (mean, gradient) in enumerate(pairs):
            if (matrix := self._matrices.get(index)) is None:
                gradient.copy_(mean)
            else:
                matrix.rebuild(mean, gradient)
        self._take_step(update, None)

    def adopt_weights(self) -> None:
        for matrix in self._matrices.values():
            matrix.error = None

    def save(self, for_joiner: bool) -> dict[str, Any]:
        named = {self.replica.names[index]: matrix for index, matrix in self._matrices.items()}
        saved: dict[str, Any] = {"low_rank_bases": {n: m.bases.copy() for n, m in named.items()}}
        if not for_joiner:
            saved["low_rank_errors"] = {n: m.error for n, m in named.items() if m.error is not None}
        return saved

    def check(self, saved: dict[str, Any]) -> None:
        for index, (bases, error) in self._saved_parts(saved).items():
            name, like = self.replica.names[index], self._buffer.slots[index]
            for basis, own in zip(bases, self._matrices[index].bases, strict=True):
                checkpoint.check_tensors("low-rank basis", {name: basis}, [name], [own])
            if error is not None and (error.shape, error.dtype) != (like.shape, like.dtype):
                raise ValueError("the shape of its error feedback")
            if not tensor_views.all_finite([*bases] if error is None else [*bases, error]):
                raise ValueError("its low-rank state is not finite")

    def load(self, saved: dict[str, Any]) -> None:
        parts = self._saved_parts(saved)
        for index, matrix in self._matrices.items():
            bases, error = parts.get(index, (self._first_bases[index], None))
            matrix.bases = [basis.to("cpu", copy=True) for basis in bases]
            matrix.error = None if error is None else error.to("cpu", copy=True).contiguous()

    def _saved_parts(self, saved: dict[str, Any]) -> dict[int, tuple[list[Tensor], Tensor | None]]:
        """By position, as names may differ. Nothing from a run with another rank, or with none."""
        bases, errors = saved.get("low_rank_bases", {}), saved.get("low_rank_errors", {})
        if not bases or any(len(pair[0]) != self._rank for pair in bases.values()):
            return {}
        return {
            index: (pair, errors.get(name))
            for index, (name, pair) in zip(self._matrices, bases.items(), strict=True)
        }


# The functions below give the same bits on any hardware and with any number of threads, which
# torch's matrix products and QR do not. They use only single IEEE operations, in a fixed order.


def expand(left: Tensor, right: Tensor, out: Tensor) -> None:
    """out = left' right, for factors with a row for each rank."""
    factors, rights, result = left.numpy(), right.numpy(), out.numpy()
    step = max(_BLOCK_ELEMENTS // result.shape[1], 1)
    term = np.empty_like(result[:step])
    for start in range(0, len(result), step):
        block, columns = result[start : start + step], factors[:, start : start + step, None]
        np.multiply(columns[0], rights[0], out=block)
        for column, row in zip(columns[1:], rights[1:], strict=True):
            block += np.multiply(column, row, out=term[: len(block)])


def inner_products(rows: Tensor, others: Tensor) -> Tensor:
    """rows others', for two sets of a few long rows."""
    wide = others.double().numpy()
    products = np.stack([np.cumsum(row * wide, 1)[:, -1] for row in rows.numpy()])
    return torch.from_numpy(products).to(rows.dtype)


def orthonormal(factor: Tensor) -> Tensor:
    """Gram-Schmidt on its rows. A row that adds no direction is replaced by a seeded random one."""
    done: list[np.ndarray[Any, Any]] = []
    for number, row in enumerate(factor.numpy().astype(np.float64)):
        direction, seed = _new_direction(row, done), number
        while direction is None:
            noise = np.random.PCG64(seed).random_raw(len(row)) >> np.uint64(11)
            direction, seed = _new_direction(noise / 2.0**53 - 0.5, done), seed + len(factor)
        done.append(direction)
    return torch.from_numpy(np.stack(done)).to(factor.dtype)


def _new_direction(
    row: np.ndarray[Any, Any], done: list[np.ndarray[Any, Any]]
) -> np.ndarray[Any, Any] | None:
    if not 0 < (peak := float(np.abs(row).max())) < math.inf:
        return None
    row = row / peak
    for other in done:
        row = row - np.cumsum(row * other)[-1] * other  # cumsum adds in order, and sum does not
    norm = math.sqrt(np.cumsum(row * row)[-1])
    return row / norm if norm > 1e-6 else None
