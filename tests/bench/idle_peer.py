from bench.peers import Peer


class IdlePeer(Peer):
    """Reports a full round, and changes nothing."""

    def join(self, address, **options):
        return "nowhere"

    def step(self):
        return list(range(self.size))
