"""Snapshots: the copies of a state that state transfer sends and receives."""
