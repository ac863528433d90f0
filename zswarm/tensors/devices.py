"""What differs between devices: streams, pinned memory, and which threads may use them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# Their queue of commands has no lock, so two threads must never use one of them at once.
SINGLE_THREADED = {"mps"}


def has_streams(device: torch.device) -> bool:
    """Only then does zswarm pin memory for it, and copy without blocking."""
    return device.type != "cpu" and hasattr(_module(device), "current_stream")


def single_threaded(devices: Iterable[torch.device]) -> bool:
    return any(device.type in SINGLE_THREADED for device in devices)


def _module(device: torch.device) -> Any:
    """Such as torch.cuda."""
    return getattr(torch, device.type, None)


def transfer(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`. With pinned memory it is only queued: see `Streams.wait`."""
    host, other = (target, source) if target.is_cpu else (source, target)
    queued = has_streams(other.device) and host.is_cpu and host.is_pinned()
    return target.copy_(source, non_blocking=queued)


class Streams:
    """One stream on each of some devices. Those that have no streams run all work in order."""

    def __init__(self, streams: dict[torch.device, Any]) -> None:
        self._streams = streams

    @classmethod
    def current(cls, devices: Iterable[torch.device]) -> Streams:
        """Those on which the calling thread queues its work."""
        return cls({d: _module(d).current_stream(d) for d in set(devices) if has_streams(d)})

    @classmethod
    def new(cls, devices: Iterable[torch.device]) -> Streams:
        return cls({d: _module(d).Stream(d) for d in set(devices) if has_streams(d)})

    def __bool__(self) -> bool:
        return bool(self._streams)

    def follow(self, earlier: Streams) -> None:
        """Put later work on these after what is queued on `earlier` now. The host does not wait."""
        for device, stream in self._streams.items():
            if (other := earlier._streams.get(device)) is not None and other != stream:
                stream.wait_event(other.record_event())

    def wait(self) -> None:
        """Block until what is queued now is done. Work that other threads add does not count."""
        for stream in self._streams.values():
            stream.record_event().synchronize()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Queue the calling thread's work on these."""
        with contextlib.ExitStack() as stack:
            for device, stream in self._streams.items():
                # Our threads start on device 0, and must not create a context there.
                stack.enter_context(_module(device).device(device))
                stack.enter_context(_module(device).stream(stream))
            yield
