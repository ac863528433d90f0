"""Carries large payloads through shared memory between peers of one machine."""
