"""A local swarm of real peers, and a simulator that runs the real protocols under faults."""

from zswarm.testing.local import local_swarm

__all__ = ["local_swarm"]
