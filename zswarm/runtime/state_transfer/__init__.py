"""Serves state to joiners and loads it from donors, on real tensors."""
