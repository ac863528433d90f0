"""How a command ends: exit codes and signals."""

from __future__ import annotations

import contextlib
import enum
import signal
import threading
from collections.abc import Iterator

from zswarm.errors import AuthError, ConfigError, JoinError, ZswarmError


class Exit(enum.IntEnum):
    """The exit codes. `zswarm --help` explains each."""

    OK = 0
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    DENIED = 4
    INTERRUPTED = 130


def exit_code(error: ZswarmError) -> Exit:
    if isinstance(error, AuthError):
        return Exit.DENIED
    if isinstance(error, JoinError):
        return Exit.UNREACHABLE
    return Exit.USAGE if isinstance(error, ConfigError) else Exit.FAILED


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the block as if it had finished. A second signal kills."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in signals} if on_main else {}
    try:
        yield
    except KeyboardInterrupt:
        pass
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
