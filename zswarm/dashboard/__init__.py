"""Shows what a swarm is doing: as a web page, as JSON, and for Prometheus.

`collector` asks the peers, and `parse` checks their answers. `history/` remembers runs and events,
for which `recorder` keeps looking while nobody else does. `life` judges each run, and `aggregate`
builds an `Overview` from all that. `app` and `server` serve it. Nothing here imports torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

__all__ = ["serve"]


@contextlib.contextmanager
def serve(swarm: Swarm, address: str | int = "", *, hosts: Iterable[str] = ()) -> Iterator[str]:
    """Serve the page, /status.json and /metrics from background threads, within a `with` block.

    The page has no password.

    Args:
        swarm: Any member of the swarm to show, such as an observer.
        address: A port, or host:port. The host defaults to loopback, and the port to a free one.
        hosts: Further names under which browsers may ask for the page.

    Yields:
        The page's URL.

    Raises:
        ConfigError: `address` cannot be read.
        JoinError: The address cannot be listened on.
    """
    from zswarm.dashboard.recorder import Recorder
    from zswarm.dashboard.server import serving  # Flask is slow to import

    with Recorder().watching(swarm) as collector, serving(swarm, collector, address, hosts) as url:
        yield url
