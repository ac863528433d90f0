"""Reports a download's progress, to the user's function or as a bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from zswarm.text import printable

Progress = Callable[[int, int], object] | bool | None


@contextlib.contextmanager
def reporter(progress: Progress, prefix: str) -> Iterator[Callable[[int, int], object]]:
    """Yield the function of (done, total) that `progress` asks for. A bar appears on first use."""
    if callable(progress):
        yield progress
    elif progress or (progress is None and _on_terminal()):
        with _bar(f"state of '{printable(prefix, 40)}'") as show:
            yield show
    else:
        yield lambda done, total: None


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no stderr, or it is closed
        return False


@contextlib.contextmanager
def _bar(title: str) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or tqdm would leave a thread behind

    bars: list[Bar] = []

    def show(done: int, total: int) -> None:
        if not bars:
            bars.append(Bar(desc=title, total=total, initial=done, unit="B", unit_scale=True))
        bar = bars[0]
        if total != bar.total or done < bar.n:  # the download began again, with other bytes
            bar.reset(total)
        bar.update(done - bar.n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()
