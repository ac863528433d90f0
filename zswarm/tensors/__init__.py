"""The arithmetic on the user's tensors. No other package of the core imports torch.

`tensorset` checks and describes the tensors. `layout` cuts them into chunks, and `codecs` turn
chunks into bytes. A `workspace` keeps an averager's buffers, and begins a `chunk_ops.ChunkOps` for
each attempt at a round. `snapshot/` is for state transfer.
"""
