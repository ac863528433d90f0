"""One peer of each system behind the same methods. These actors run in worker processes."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from bench.inputs import Inputs

_TIMEOUT = 120.0


class Peer:
    """The calls come in this order: join, start, any number of fill, timed and check, close."""

    def __init__(self, rank: int, size: int, ip: str, floats: int, tensors: int) -> None:
        self.rank, self.size, self.ip = rank, size, ip
        each, extra = divmod(floats, tensors)
        self.tensors = [torch.ones(each + (index < extra)) for index in range(tensors)]
        self.inputs = Inputs()
        self.cleanup = contextlib.ExitStack()

    def join(self, address: Any, **options: Any) -> Any:
        """Join the peer at `address`, or be the first. Return an address for others."""
        raise NotImplementedError

    def start(self, **options: Any) -> None:
        """Get ready for rounds, once all have joined."""

    def step(self) -> list[int]:
        """Replace the tensors with the mean, and return the ranks that contributed."""
        raise NotImplementedError

    def hold(self) -> contextlib.AbstractContextManager[Any]:
        """Grant access to the tensors."""
        return contextlib.nullcontext()

    def digest(self, arrays: Sequence[np.ndarray]) -> str | None:
        """A hash of the result, from a system that promises the same bytes to all peers."""
        return None

    def fill(self, turn: int, rank: int | None = None) -> None:
        with self._arrays() as arrays:
            self.inputs.fill(arrays, turn, self.rank if rank is None else rank)

    def timed(self, action: str, at: float) -> tuple[float, float, float, Any]:
        """Run `action` at the time `at`. Return its start, its end, its CPU time and its result."""
        act: Callable[[], Any] = getattr(self, action)
        time.sleep(max(at - time.monotonic(), 0))
        cpu = time.process_time()
        start = time.monotonic()
        result = act()
        end = time.monotonic()
        return start, end, time.process_time() - cpu, result

    def check(self, turn: int, ranks: Sequence[int], tolerance: float) -> str | None:
        with self._arrays() as arrays:
            self.inputs.check(arrays, turn, ranks, tolerance)
            return self.digest(arrays)

    def close(self) -> None:
        self.cleanup.close()

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[list[np.ndarray]]:
        with self.hold():
            yield [tensor.numpy() for tensor in self.tensors]


class ZswarmPeer(Peer):
    def join(self, address: str | None, **options: Any) -> str | None:
        import zswarm

        swarm = zswarm.Swarm(address or (), listen=f"{self.ip}:0", name=str(self.rank), **options)
        self.swarm = self.cleanup.enter_context(swarm)
        return swarm.address

    def start(self, **options: Any) -> None:
        import zswarm

        self.swarm.wait_for_peers(self.size - 1, timeout=_TIMEOUT)
        options = {"target_group_size": self.size, **options}
        averager = zswarm.Averager(self.swarm, self.tensors, prefix="bench", **options)
        self.averager = self.cleanup.enter_context(averager)

    def step(self) -> list[int]:
        return self._ranks(self.averager.step(gather=self.rank, timeout=_TIMEOUT))

    def step_behind_busy_loop(self) -> list[int]:
        future = self.averager.step(gather=self.rank, timeout=_TIMEOUT, wait=False)
        while not future.done():
            for _ in range(10_000):
                pass
        return self._ranks(future.result())

    def download(self) -> None:
        self.averager.load_state_from_peers(timeout=_TIMEOUT)

    def bytes_sent(self) -> tuple[int, int]:
        """All so far, and those of them that went through shared memory."""
        counts = self.swarm.stats()
        return counts["bytes_sent"], counts["shared_bytes_sent"]

    def hold(self) -> contextlib.AbstractContextManager[Any]:
        return self.averager.get_tensors()

    def digest(self, arrays: Sequence[np.ndarray]) -> str:
        import xxhash

        digest = xxhash.xxh3_128()
        for array in arrays:
            digest.update(array)
        return digest.hexdigest()

    @staticmethod
    def _ranks(result: Any) -> list[int]:
        return [result.gathered[peer] for peer in result.peers if peer in result.contributors]


class GlooPeer(Peer):
    def join(self, address: str | None) -> str:
        self.address = address or gloo_rendezvous(self.cleanup)
        return self.address

    def start(self) -> None:
        start_gloo(self.address, self.ip, self.rank, self.size)
        self.cleanup.callback(torch.distributed.destroy_process_group)

    def step(self) -> list[int]:
        for tensor in self.tensors:
            torch.distributed.all_reduce(tensor)
            tensor.div_(self.size)
        return list(range(self.size))


class MpiPeer(Peer):
    def join(self, address: None) -> None:
        """mpirun has introduced the peers."""

    def start(self) -> None:
        from mpi4py import MPI  # which waits for all ranks

        self._mpi = MPI

    def step(self) -> list[int]:
        for tensor in self.tensors:
            self._mpi.COMM_WORLD.Allreduce(self._mpi.IN_PLACE, tensor.numpy())
            tensor.div_(self.size)
        return list(range(self.size))


class HivemindPeer(Peer):
    def join(self, address: list[str] | None) -> list[str]:
        self.dht = start_hivemind_dht(address, self.ip)
        self.cleanup.callback(self.dht.shutdown)
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def start(self, **options: Any) -> None:
        import hivemind

        # Without a target size, hivemind waits for five seconds in every round.
        self.averager = hivemind.DecentralizedAverager(
            self.tensors,
            self.dht,
            start=True,
            prefix="bench",
            target_group_size=self.size,
            min_group_size=self.size,
            **options,
        )
        self.cleanup.callback(self.averager.shutdown)

    def step(self) -> list[int]:
        return sorted(self.averager.step(gather=self.rank, timeout=_TIMEOUT).values())

    def download(self) -> None:
        # hivemind returns nothing until the donor's announcement has arrived, during warm-up.
        deadline = time.monotonic() + _TIMEOUT
        while (state := self.averager.load_state_from_peers()) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("hivemind found no donor")
        # It returns new tensors. Copying them into the model is left out of its time.
        self.tensors = list(state[1])

    def hold(self) -> contextlib.AbstractContextManager[Any]:
        return self.averager.get_tensors()


def gloo_rendezvous(cleanup: contextlib.ExitStack) -> str:
    return f"file://{cleanup.enter_context(tempfile.TemporaryDirectory())}/gloo"


def start_gloo(rendezvous: str, ip: str, rank: int, size: int, backend: str = "gloo") -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = "lo" if ip == "127.0.0.1" else "eth0"
    torch.distributed.init_process_group(
        backend, rendezvous, timedelta(seconds=_TIMEOUT), world_size=size, rank=rank
    )


def start_hivemind_dht(initial_peers: list[str] | None, ip: str) -> Any:
    """A DHT node that makes no attempt to reach beyond its namespace."""
    import hivemind

    return hivemind.DHT(
        initial_peers,
        start=True,
        host_maddrs=[f"/ip4/{ip}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
    )
