"""Lets zswarm's own threads read a model that the trainer may be using on a device."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from zswarm.errors import ZswarmError
from zswarm.tensors.devices import Streams, single_threaded

T = TypeVar("T")


class DeviceAccess:
    """Work runs on the trainer's streams, and so after all that the trainer has queued. On a device
    that allows only one thread it runs on the trainer's thread, inside its next call.

    Attributes:
        streams: The trainer's, as of its latest call.
        single_threaded: Whether the model is on such a device.
        wake: Makes a trainer that waits inside a call come to `serve`.
    """

    def __init__(self) -> None:
        self.streams = Streams({})
        self.single_threaded = False
        self.wake: Callable[[], object] = lambda: None
        self._trainer = threading.current_thread()
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._closed = False

    def follow_trainer(self, used: set[torch.device]) -> None:
        """On the trainer's thread, at the start of each call."""
        self._trainer = threading.current_thread()
        self.single_threaded = single_threaded(used)
        streams = Streams.current(used)
        streams.follow(self.streams)
        self.streams = streams

    def run(self, work: Callable[[], T]) -> T:
        """On any thread. The caller must not hold the replica's lock."""
        if not self.single_threaded or threading.current_thread() is self._trainer:
            with self.streams.entered():
                return work()
        result: Future[T] = Future()
        self._waiting.append((work, result))
        if self._closed:
            self.close()
        self.wake()
        return result.result()

    def serve(self) -> None:
        """On the trainer's thread, between tasks."""
        while self._waiting:
            with contextlib.suppress(IndexError):  # close() was quicker
                work, result = self._waiting.popleft()
                try:
                    result.set_result(work())
                except BaseException as error:
                    result.set_exception(error)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._waiting.popleft()[1].set_exception(ZswarmError("the optimizer is closed"))
