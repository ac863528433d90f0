"""The network: the connections between peers. No other package of the core touches a socket.

Start at `transport.py`, which puts the parts together. A message leaves through `connection_pool`,
which opens a connection (`dial`, `connect`, `dealer`) or uses one that the `listener` accepted, or
else through a `relay`. Control messages stay on ZeroMQ, and bulk goes over a `stream`. All of it
runs on the swarm's one I/O thread (`reactor`) unless a docstring says otherwise, and so needs no
locks.
"""
