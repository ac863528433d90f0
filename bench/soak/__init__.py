"""Long runs of real processes under random faults: one of averagers, and one of optimizers.

Each has three files: the faults, the peer's script (`_peer`), and what must hold (`_checks`).
"""
