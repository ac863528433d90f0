"""Runs an averager's steps and rounds on real tensors."""
