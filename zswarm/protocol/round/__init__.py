"""A round: how a group computes one mean, and agrees on whether to apply it.

`member.py` runs one member's part. It moves data with `scatter_reduce.py`, and ends the round by
the rule in `commit.py`. A member's *rank* is its index in `Begin.members`. Rank 0 is the leader.
"""
