"""The ranks of one torch.distributed job, which act as one peer.

Rank 0 decides. The others wait for its orders, and so every rank makes the same collective calls
in the same order, whatever happens in the swarm. Only the thread that trains makes them.
"""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zswarm.errors import ConfigError, RemoteError, ZswarmError

_PULSE = 5.0  # far below the timeout of any process group
_PIECE = 32 << 20


class Site:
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
        self._orders: dict[str, Callable[..., Any]] = {"pulse": lambda: None, "fail": _fail}
        self._last_order = time.monotonic()
        if self.size > 1:
            self._root = dist.get_process_group_ranks(process_group or dist.group.WORLD)[0]
            self._device = _device(str(dist.get_backend(process_group)))

    def obey(self, **orders: Callable[..., Any]) -> None:
        self._orders.update(orders)

    def conduct(self, decide: Callable[[], None]) -> None:
        """Called on all ranks: rank 0 runs `decide`, and the others follow it, errors included."""
        if self.size == 1:
            decide()
        elif self.rank > 0:
            while (order := self._receive()) is not None:
                self._orders[order[0]](*order[1])
        else:
            try:
                decide()
            except ZswarmError as error:
                self._send("fail", (type(error), str(error)))
                raise
            self._broadcast(torch.zeros(1, dtype=torch.int64))

    def everywhere(self, order: str, *arguments: Any) -> Any:
        """Carry out an order on all ranks. Returns what it returns on rank 0."""
        if self.size > 1:
            self._send(order, arguments)
        return self._orders[order](*arguments)

    def shardwise(self, order: str, *arguments: Any) -> Any:
        """Carry out an order on each rank that has a shard of its own: under DDP, on rank 0."""
        if self.sharded:
            self._send(order, arguments)
        return self._orders[order](*arguments)

    def pulse(self) -> None:
        """Keep the other ranks' collectives from timing out during a long wait."""
        if self.size > 1 and self.rank == 0 and time.monotonic() - self._last_order > _PULSE:
            self._send("pulse", ())

    def total(self, *counts: int) -> list[int]:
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

    def gather_shards(self, value: Any) -> list[Any]:
        return self.gather(value) if self.sharded else [value]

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

    # Pickle here only carries objects that rank 0 has built to the job's own ranks, as
    # torch.distributed does. Tensors follow by themselves, uncopied.

    def _send(self, order: str, arguments: tuple[Any, ...]) -> None:
        tensors: list[Tensor] = []

        class Packer(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if not isinstance(value, Tensor):
                    return None
                tensors.append(value)
                return tuple(value.shape), value.dtype

        stream = io.BytesIO()
        Packer(stream).dump((order, arguments))
        self._broadcast(torch.tensor([stream.tell()]))
        self._broadcast(torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8))
        for tensor in tensors:
            self._broadcast(tensor)
        tensors.clear()  # the class above is a cycle, which would keep them until a collection
        self._last_order = time.monotonic()

    def _receive(self) -> tuple[str, tuple[Any, ...]] | None:
        def take(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return self._broadcast(torch.empty(shape, dtype=dtype, device="cpu"))

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, description: Any) -> Tensor:
                return take(*description)

        size = int(take((1,), torch.int64))
        if size == 0:
            return None
        return Unpacker(io.BytesIO(take((size,), torch.uint8).numpy().data)).load()  # type: ignore[no-any-return]


def _device(backend: str) -> torch.device:
    if "nccl" in backend and "gloo" not in backend:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _fail(kind: type[ZswarmError], text: str) -> None:
    try:
        error = kind(text)
    except TypeError:
        error = RemoteError(text)
    raise error
