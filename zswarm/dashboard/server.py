"""Runs the dashboard's HTTP server on threads of this process."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import flask
from waitress import wasyncore
from waitress.server import create_server

from zswarm.dashboard.app import make_app
from zswarm.dashboard.collector import OverviewCollector
from zswarm.dashboard.join_hint import join_script
from zswarm.errors import JoinError
from zswarm.net.resolve import resolve
from zswarm.swarm import Swarm
from zswarm.wire.address import Address, parse_address

logger = logging.getLogger("zswarm")


@contextlib.contextmanager
def serving(
    swarm: Swarm,
    collector: OverviewCollector,
    address: str | int,
    hosts: Iterable[str],
    key_file: str | None = None,
) -> Iterator[str]:
    """The implementation of `zswarm.dashboard.serve`. `key_file` is named in the hint to join."""
    wanted = _parse_listen_address(address)
    names = {name.lower().rstrip(".") for name in (wanted.host, *hosts)}
    with _bind(wanted) as sock:
        bound = Address(*sock.getsockname()[:2])
        if not bound.is_loopback:
            names.add(socket.gethostname().lower())
            logger.warning(
                "the dashboard has no password, and shows names, addresses and losses to all who "
                "can reach port %d",
                bound.port,
            )
        app = make_app(collector.overview, lambda: join_script(swarm, key_file), names)
        with _http_thread(app, sock):
            shown = Address("localhost", bound.port) if bound.is_wildcard else bound
            yield f"http{str(shown).removeprefix('tcp')}/"


def _parse_listen_address(address: str | int) -> Address:
    """A port alone means loopback here, whereas for a peer it means all interfaces."""
    text = str(address).strip().removeprefix("http://").rstrip("/")
    if text.removeprefix(":").isdecimal():
        text = f"127.0.0.1:{text.removeprefix(':')}"
    return parse_address(text, argument="dashboard", listening=True)


def _bind(address: Address) -> socket.socket:
    problem = "no such host"
    for ip in resolve(address.host)[:1]:
        try:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            return socket.create_server((ip, address.port), family=family)
        except OSError as error:
            problem = os.strerror(error.errno or 0).lower()
    raise JoinError(
        f"the dashboard cannot listen on {str(address).removeprefix('tcp://')}: {problem}. "
        "Choose another address, or port 0 for a free one."
    )


@contextlib.contextmanager
def _http_thread(app: flask.Flask, sock: socket.socket) -> Iterator[None]:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # viewers queue for one overview
    channels: dict[int, Any] = {}
    server: Any = create_server(
        app,
        map=channels,
        sockets=[sock],
        ident="zswarm",
        max_request_body_size=1024,
        max_request_header_size=64 * 1024,
        asyncore_use_poll=True,  # select() fails beside the many sockets of a large swarm
    )

    thread = threading.Thread(target=server.run, name="zswarm-dashboard", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown(timeout=5.0)
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
        thread.join()
