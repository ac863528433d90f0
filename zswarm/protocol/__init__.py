"""Every decision among peers, as state machines that do no input or output.

A machine has no socket, thread, clock, tensor or global random source. Events and the time go in,
and actions come out, so the same code runs on ZeroMQ and in the simulator. Start at `peer.py`.
"""
