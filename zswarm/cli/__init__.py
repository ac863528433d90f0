"""The `zswarm` command. Each subcommand imports torch, ZeroMQ or Flask only when it runs."""

from zswarm.cli.program import main

__all__ = ["main"]
