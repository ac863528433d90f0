"""Carries out what the state machines decide, on the real network and on real tensors.

`engine` runs the machines. Most other modules are services of the engine, each of which handles one
family of actions and wakes the threads that wait for them.
"""
