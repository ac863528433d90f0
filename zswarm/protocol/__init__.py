"""Pure state machines: no socket, thread, clock, global random source or tensor."""
