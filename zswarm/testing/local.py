"""Starts a swarm of real peers on loopback, for tests."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from zswarm import arguments
from zswarm.errors import ConfigError
from zswarm.swarm import Swarm


@contextlib.contextmanager
def local_swarm(n: int, *, clients: Collection[int] = (), **options: Any) -> Iterator[list[Swarm]]:
    """Start `n` peers in this process that all know each other, and close them afterwards.

    Args:
        n: From 1 to 1024. They are named "peer-0" and so on.
        clients: The indices of the peers that do not listen.
        **options: Passed to every `Swarm`.

    Returns:
        A context manager that gives the peers, in the order of their indices.

    Raises:
        ConfigError: An argument is invalid, or no peer would listen.
    """
    n = arguments.whole("n", n, 1, 1024)
    if not set(clients) < set(range(n)):
        raise ConfigError(f"clients must be indices below {n}, and leave one peer listening")
    swarms: dict[int, Swarm] = {}
    with contextlib.ExitStack() as stack:
        first: list[str] = []
        for index in sorted(range(n), key=lambda index: index in clients):
            swarm = Swarm(first, name=f"peer-{index}", client_mode=index in clients, **options)
            swarms[index] = stack.enter_context(swarm)
            first = first or [str(swarm.address)]
        for swarm in swarms.values():
            swarm.wait_for_peers(n - 1)
        yield [swarms[index] for index in range(n)]
