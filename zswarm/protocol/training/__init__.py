"""The decisions of a training run, as pure machines behind `Coordinator.handle(event, now)`.

Start with `coordinator.py`. docs/architecture.md explains the protocol.
"""
