import socket

import pytest
import zmq

from tests.net.peers import Peer
from tests.net.raw import Raw


@pytest.fixture
def start():
    """Starts peers that know each other's cards, and checks that none of them crashed."""
    directory, peers = {}, []

    def start_peer(directory=directory, **options):
        peers.append(Peer(directory, **options))
        return peers[-1]

    yield start_peer
    for peer in peers:
        peer.close()
    for peer in peers:
        for crash in peer.crashes:
            raise crash


@pytest.fixture
def raw():
    """Connects hand-driven diallers to a peer."""
    context, made = zmq.Context(), []

    def connect(peer, **options):
        made.append(Raw(context, peer, **options))
        return made[-1]

    yield connect
    context.destroy(linger=0)


@pytest.fixture
def silent():
    """The address of a port that accepts connections and never says a word."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def refusing():
    """The address of a port that is ours, but does not listen."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{sock.getsockname()[1]}"
