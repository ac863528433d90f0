"""A payload whose bytes lie in many places, so that it can be sent without being gathered."""

from __future__ import annotations

import bisect
import itertools


class Scattered:
    """Flat byte views, none empty, that stand for their bytes laid end to end."""

    __slots__ = ("_starts", "nbytes", "views")

    def __init__(self, views: list[memoryview]) -> None:
        self.views = views
        self._starts = [0, *itertools.accumulate(map(len, views))]
        self.nbytes = self._starts.pop()

    def __len__(self) -> int:
        return self.nbytes

    def __bytes__(self) -> bytes:
        return b"".join(self.views)

    def between(self, start: int, stop: int) -> list[memoryview]:
        """Views of the bytes [start, stop), of which there must be some."""
        first = bisect.bisect_right(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, stop) - 1
        views = self.views[first : last + 1]
        views[-1] = views[-1][: stop - self._starts[last]]
        views[0] = views[0][start - self._starts[first] :]
        return views
