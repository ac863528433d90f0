"""Actors that encode and average SparseLoCo's messages, and a team of them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch

from bench.inputs import WrongResult
from bench.peers import ZswarmPeer
from bench.processes import Worker, call_all
from bench.team import Team
from zswarm.tensors.tensorset import TensorSet
from zswarm.tensors.top_k import TopK, to_tiles
from zswarm.tensors.workspace import Workspace

_CODEC = TopK(64, error_decay=0.95)
_SIDE = 1024
_CHUNK = 2**19  # as an all-gather has them


class Encoder:
    """Does what a peer does to send its progress, which is matrices of 1,024 × 1,024."""

    def __init__(self, floats: int) -> None:
        self._matrices = torch.randn(-(-floats // _SIDE**2), _SIDE, _SIDE)

    def start(self) -> None:
        tensors = TensorSet([self._matrices], _CODEC, "mean")
        self._workspace = Workspace(tensors.schema, tensors, error_feedback=True)

    def encode(self) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        for matrix in self._matrices:
            to_tiles(matrix)
        attempt = self._workspace.begin(_CHUNK, [1.0, 1.0], own=0, all_gather=True)
        for chunk in range(len(attempt.sizes)):
            attempt.encode(chunk)
        return time.monotonic() - start

    def close(self) -> None:
        self._workspace.release()


class SparsePeer(ZswarmPeer):
    def start(self, **options: Any) -> None:
        super().start(compression=_CODEC, error_feedback=False, **options)

    def result_digest(self) -> str:
        with self._arrays() as arrays:
            return self.digest(arrays)

    def error(self, turn: int) -> float:
        """The largest distance from the mean of all messages, in units of one message's entry."""
        [result] = self.tensors
        total, values = torch.zeros_like(result), torch.empty_like(result)
        for rank in range(self.size):
            self.inputs.fill([values.numpy()], turn, rank)
            _CODEC.decode(_CODEC.encode(values), values)
            total += values
        with self.hold():
            return (result * self.size - total).abs().max().item()


class SparseTeam(Team):
    actor = "bench.sparse_peers:SparsePeer"

    def check(
        self, workers: Sequence[Worker], reports: Sequence[list[int]], expected: Sequence[int]
    ) -> None:
        if len(set(call_all(workers, "result_digest"))) != 1:
            raise WrongResult("the peers hold different bytes")
        if not (error := workers[0].call("error", turn=self.turn)) < 0.1:  # int8 stays below that
            raise WrongResult(f"the result is off the mean by {error:.3g} entries")
