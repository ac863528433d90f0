"""The one deadline of a call or of a background round."""

from __future__ import annotations

DEFAULT_TIMEOUT = 600.0


class Deadline:
    """The user's `timeout` never starts again. It bounds waiting, and not the trainer's own work.

    Without one, peers have `DEFAULT_TIMEOUT` to appear, and data may move for as long as it takes.
    """

    __slots__ = ("at", "began", "timeout")

    def __init__(self, timeout: float | None, now: float) -> None:
        self.timeout = timeout
        self.began = now
        self.at = now + (timeout or DEFAULT_TIMEOUT)

    def left(self, now: float) -> float | None:
        """The timeout for a round or a download that starts now."""
        return None if self.timeout is None else max(0.01, self.at - now)

    def worked(self, seconds: float) -> None:
        """The trainer has spent this long on its own tensors."""
        self.at += seconds

    def data_moved(self, now: float) -> None:
        """A round or a download has ended, and its time does not count as waiting for peers."""
        if self.timeout is None:
            self.at = now + DEFAULT_TIMEOUT
