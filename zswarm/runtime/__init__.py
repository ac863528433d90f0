"""Carries out what the state machines decide, on the real network and real tensors."""
