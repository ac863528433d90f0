"""Typed messages, their encoding and their limits."""
