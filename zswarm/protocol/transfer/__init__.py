"""State transfer: donors lend snapshots, and a joiner pulls one from many of them at once."""

from zswarm.protocol.transfer.donor import Donor
from zswarm.protocol.transfer.joiner import Joiner

__all__ = ["Donor", "Joiner"]
