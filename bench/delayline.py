"""Carry frames between two tap devices after a fixed delay, for kernels without netem.

Run as `delayline.py FD FD SECONDS`. The taps pass on TCP segments of many packets whole, which
keeps the frame rate within reach of Python. A frame is late by up to two ticks, and never early.
"""

import os
import select
import sys
import time
from collections import deque

_LARGEST_FRAME = 66_000
_TICK = 0.001  # frames move in batches, since a wake-up costs more than a frame


def carry(left: int, right: int, delay: float) -> None:
    os.set_blocking(left, False)
    os.set_blocking(right, False)
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        if in_flight:
            time.sleep(_TICK)
        else:
            select.select([left, right], [], [])
        due = time.monotonic() + delay
        for source, target in ((left, right), (right, left)):
            try:
                while True:
                    in_flight.append((due, target, os.read(source, _LARGEST_FRAME)))
            except BlockingIOError:
                pass
        now = time.monotonic()
        while in_flight and in_flight[0][0] <= now:
            _, tap, frame = in_flight.popleft()
            try:
                os.write(tap, frame)
            except OSError:
                pass  # the device is down, so the frame is lost as on a wire


if __name__ == "__main__":
    carry(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
