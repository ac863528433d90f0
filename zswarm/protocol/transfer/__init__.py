"""State transfer: a *joiner* downloads a snapshot of the state from many *donors* at once.

A donor keeps a snapshot only while some joiner holds a *lease* on it, which the joiner renews.
"""

from zswarm.protocol.transfer.donor import Donor
from zswarm.protocol.transfer.joiner import Joiner

__all__ = ["Donor", "Joiner"]
