"""The ranks of one torch.distributed job, and the collectives by which they act as one peer.

Rank 0 decides. The others wait for its commands, and so every rank makes the same collective calls
in the same order, whatever happens in the swarm. Only the thread that trains makes them.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.distributed.commands import CallEnded, RankError
from zswarm.protocol.training.tasks import RunsOn, Task

_PIECE = 32 << 20


class ReplicaGroup:
    """Without torch.distributed it is a group of one, and makes no collective call.

    Attributes:
        sharded: Each rank holds a part of the model, as under FSDP.
        shard: Which part this rank holds, and how many there are.
    """

    def __init__(self, process_group: Any, sharded: bool) -> None:
        ready = dist.is_available() and dist.is_initialized()
        if process_group is not None and not (
            ready and isinstance(process_group, dist.ProcessGroup)
        ):
            raise ConfigError("process_group must be a process group that this rank is in")
        self._group = process_group
        self.rank = dist.get_rank(process_group) if ready else 0
        self.size = dist.get_world_size(process_group) if ready else 1
        self.sharded = sharded and self.size > 1
        self.shard = (self.rank, self.size) if self.sharded else (0, 1)
        if self.size > 1:
            self._root = dist.get_process_group_ranks(process_group or dist.group.WORLD)[0]
            self._device = _device(dist.get_backend_config(process_group))

    def involves_others(self, task: Task) -> bool:
        return self.size > 1 and (
            task.runs_on is RunsOn.ALL or (task.runs_on is RunsOn.SHARDS and self.sharded)
        )

    def total(self, *counts: int) -> list[int]:
        """The sum of each count over the ranks."""
        if self.size == 1:
            return list(counts)
        sums = torch.tensor(counts, dtype=torch.int64, device=self._device)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange_outcomes(
        self, value: Any, error: BaseException | None
    ) -> tuple[list[Any], RankError | None]:
        """Every rank calls this after each command, so that none goes on while another has raised.

        Returns each rank's value, and the error of the first rank that has one.
        """
        if not self.total(value is not None or error is not None)[0]:
            return [None] * self.size, None
        outcomes = self.gather((value, None if error is None else RankError.of(self.rank, error)))
        values, errors = zip(*outcomes, strict=True)
        return list(values), next(filter(None, errors), None)

    @contextlib.contextmanager
    def raising_together(self) -> Iterator[None]:
        """All ranks run this block. If it raises on one, it raises on all."""
        try:
            yield
        except Exception as error:
            self.exchange_outcomes(None, error)
            raise
        if (elsewhere := self.exchange_outcomes(None, None)[1]) is not None:
            raise elsewhere.exception()

    # Pickle here only carries objects that rank 0 has built to the job's own ranks, as
    # torch.distributed does. Tensors follow by themselves, uncopied.

    def send(self, command: Task | CallEnded) -> None:
        """On rank 0."""
        if command == _PLAIN_END:  # the only command of most calls
            self._broadcast(torch.zeros(1, dtype=torch.int64))
            return
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump(command)
        self._broadcast(torch.tensor([stream.tell()]))
        self._broadcast(torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8))
        for tensor in packer.tensors:
            self._broadcast(tensor)

    def receive(self) -> Task | CallEnded:
        """On the other ranks."""
        size = int(self._take((1,), torch.int64))
        if size == 0:
            return _PLAIN_END
        stream = io.BytesIO(self._take((size,), torch.uint8).numpy().data)
        return _Unpacker(stream, self._take).load()  # type: ignore[no-any-return]

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._broadcast(torch.empty(shape, dtype=dtype, device="cpu"))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        """In pieces, so that NCCL needs no room for a whole gradient on the device."""
        tensor = tensor.contiguous()
        if tensor.numel():
            for piece in tensor.view(-1).view(torch.uint8).split(_PIECE):
                carried = piece.to(self._device)
                dist.broadcast(carried, self._root, group=self._group)
                if self.rank > 0 and carried is not piece:
                    piece.copy_(carried)
        return tensor


_PLAIN_END = CallEnded(batch_spent=True)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_sparse:  # whose dense parts come here next
            return None
        self.tensors.append(value)
        return tuple(value.shape), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, take: Callable[..., Tensor]) -> None:
        super().__init__(stream)
        self._take = take

    def persistent_load(self, description: Any) -> Tensor:
        return self._take(*description)


def _device(backends: str) -> torch.device:
    """Where collectives take their tensors. `backends` reads like "cpu:gloo,cuda:nccl".

    The host is best, as reading a result there does not wait for a device.
    """
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
