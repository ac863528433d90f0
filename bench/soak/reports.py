"""How a soak's peers report to their supervisor: JSON datagrams on a Unix socket."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from typing import Any


class Reporter:
    def __init__(self, path: str, name: str) -> None:
        self._name = name
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.connect(path)
        faulthandler.register(signal.SIGQUIT)  # how the supervisor asks a hung peer where it is

    def send(self, kind: str, **fields: Any) -> None:
        event = {"kind": kind, "peer": self._name, "at": time.monotonic(), **fields}
        self._socket.send(json.dumps(event).encode())

    @contextlib.contextmanager
    def reporting_a_crash(self) -> Iterator[None]:
        """Report whatever the block raises, and end the process."""
        try:
            yield
        except BaseException:
            self.send("crashed", error=traceback.format_exc())
            os._exit(1)
