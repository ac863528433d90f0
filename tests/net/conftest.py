import pytest

from tests.net.peers import Peer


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
