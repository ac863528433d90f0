"""The one way in which tests wait for other threads and processes."""

import time

PATIENCE = 30.0  # seconds; only a failing test waits this long


def until(condition, seconds=PATIENCE, *, what="the condition is true", every=0.002):
    """Call `condition` every so many seconds, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {seconds:g} s, still waiting until {what}"
        time.sleep(every)
    return value
