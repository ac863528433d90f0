"""A worker's extra memory as the kernel sees it, with its child processes and shared memory."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil


class MemoryMeter:
    """Peak growth since construction. It reads the kernel's high-water mark, and never samples."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._baselines: dict[int, int] = {}
        self.adopt_children()

    def adopt_children(self) -> None:
        """Count new children from now on, since what they inherited by fork is no growth."""
        for process in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(OSError, KeyError):  # it has ended
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # restarts the peak
                self._baselines.setdefault(process.pid, _peak(process.pid))

    def extra(self) -> int:
        total = _peak(self._process.pid) - self._baselines[self._process.pid]
        for child in self._process.children(recursive=True):
            with contextlib.suppress(OSError, KeyError):
                total += _peak(child.pid) - self._baselines.get(child.pid, 0)
        return max(total, 0)


def _peak(pid: int) -> int:
    sizes = _sizes(f"/proc/{pid}/status") | _sizes(f"/proc/{pid}/smaps_rollup")
    # Pages of code are left out, and a shared page is split among the processes that map it.
    held = sizes["RssAnon"] + sizes["Pss_Shmem"] + _unmapped_segments(pid)
    return held + sizes["VmHWM"] - sizes["VmRSS"]


def _sizes(path: str) -> dict[str, int]:
    found = re.findall(r"^(\w+):\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return {name: int(size) * 1024 for name, size in found}


def _unmapped_segments(pid: int) -> int:
    """Shared memory that is held by a descriptor alone appears in no process's counters."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    mapped = {int(line.split()[4]) for line in maps if "/memfd:" in line}
    segments = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(link.readlink()).startswith("/memfd:"):
                status = link.stat()
                segments[status.st_ino] = status.st_blocks * 512
    return sum(size for inode, size in segments.items() if inode not in mapped)
