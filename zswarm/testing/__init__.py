"""A local swarm of real peers, and a simulator that runs the real protocols under faults."""

from zswarm.testing.local import local_swarm
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.process import Machine
from zswarm.testing.sim.schedule import Report, simulate
from zswarm.testing.sim.world import World

__all__ = ["Machine", "Report", "Violation", "World", "local_swarm", "simulate"]
