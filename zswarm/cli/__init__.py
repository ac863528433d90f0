"""The `zswarm` command. Commands import what is heavy only when they run."""

from zswarm.cli.program import main

__all__ = ["main"]
