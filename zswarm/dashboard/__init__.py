"""What a swarm is doing: as an `Overview`, as a page, and for Prometheus. Never imports torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

__all__ = ["serve"]


@contextlib.contextmanager
def serve(swarm: Swarm, address: str | int = "", *, hosts: Iterable[str] = ()) -> Iterator[str]:
    """Serve the page and /metrics from background threads, and yield the page's URL.

    Args:
        swarm: Any member of the swarm to show, such as an observer.
        address: A port, or host:port. The host defaults to loopback, and the port to a free one.
        hosts: Further names under which browsers may ask for the page.
    """
    from zswarm.dashboard.server import serving  # Flask is slow to import

    with serving(swarm, address, hosts) as url:
        yield url
