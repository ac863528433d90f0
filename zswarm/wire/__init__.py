"""What peers send each other: typed messages, their encoding and their limits.

`gossip`, `rpc`, `rounds` and `transfer` have the messages of the state machines, which `codec`
encodes. `greeting` has those that never leave the network layer. `link` is the interface between
the machines and the network.
"""
