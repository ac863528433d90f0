"""All that differs between Linux, macOS and Windows. No other module asks which system it is on.

|                          | Linux          | macOS               | Windows                    |
|--------------------------|----------------|---------------------|----------------------------|
| memory that peers share  | memfd, /proc   | none                | none                       |
| giving pages back        | madvise        | madvise, as a hint  | with their whole mapping   |
| telling sockets apart    | by inode       | by addresses        | by addresses               |
| TCP's algorithm, figures | by socket      | fixed, unknown      | fixed, unknown             |
| waiting for sockets      | epoll          | kqueue              | select, 512 at a time      |
| Ctrl-C in a lock's wait  | interrupts it  | interrupts it       | only between short waits   |
| a limit on descriptors   | `ulimit -n`    | `ulimit -n`         | none for sockets           |

The branches test `sys.platform` itself, which is the form that `mypy --platform` understands.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import select
import selectors
import signal
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl
    import resource

_MADV_POPULATE_WRITE = 23  # which the mmap module lacks
_HUGE_PAGE = 2 * 1024 * 1024
# tcpi_rtt, tcpi_total_retrans, tcpi_bytes_received, tcpi_min_rtt and tcpi_data_segs_out
_TCP_INFO = struct.Struct("=68xI28xI24xQ12xI4xI")
_MOST_PIECES = 1024  # IOV_MAX
_JOINED_BYTES = 16 * 1024
_SELECT_LIMIT = 512  # the FD_SETSIZE that Python for Windows is built with
_SELECT_TURN_SECONDS = 0.002
_SLICE_SECONDS = 0.1
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`

# Private memory


def map_anonymous(nbytes: int, *, huge: bool = True) -> mmap.mmap:
    """Private zeroed memory. A page costs memory only once it is written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if huge and nbytes >= _HUGE_PAGE:
        advise(memory, "MADV_HUGEPAGE", 0, nbytes)
    return memory


def fault_in(memory: mmap.mmap, start: int, stop: int) -> None:
    """Get the pages of bytes [start, stop) in one call, which is quicker than one fault each.

    For memory that a round waits for, prefer this to huge pages. A virtual machine may have given
    its free huge pages back to its host, and then they take three times as long.
    """
    if sys.platform == "linux":
        first = start - start % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # before Linux 5.14
            memory.madvise(_MADV_POPULATE_WRITE, first, stop - first)


def free_pages(memory: mmap.mmap, start: int, stop: int) -> None:
    """Give the whole pages within bytes [start, stop) back to the system."""
    first, end = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if end > first:
        advise(memory, "MADV_DONTNEED", first, end - first)


def advise(memory: mmap.mmap, advice: str, start: int, length: int) -> None:
    """`madvise`, unless this system lacks that advice or refuses it, as for locked memory."""
    if sys.platform != "win32" and hasattr(mmap, advice):
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, advice), start, length)


def linked_function(library: str | None, name: str) -> Callable[..., object] | None:
    """A C function of a loaded library or of one that it links to, called with the GIL held.

    None if it is not found. Windows does not search the linked libraries.
    """
    try:
        function: Callable[..., object] = getattr(ctypes.PyDLL(library), name)
    except (AttributeError, OSError):
        return None
    return function


# Memory that the processes of one machine share


def has_memfd() -> bool:
    """Whether there are files that live in memory alone, and that other processes can open."""
    return sys.platform == "linux" and hasattr(os, "memfd_create")


def create_memfd(name: str) -> int | None:
    """A new memfd that only this user can open. None where there is no such thing."""
    if sys.platform != "linux" or not has_memfd():
        return None
    try:
        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES):  # a sandbox forbids the call
            return None
        raise
    try:
        os.fchmod(fd, 0o600)
    except OSError:
        os.close(fd)
        raise
    return fd


def open_memfd(pid: str, number: str, name: str, writable: bool) -> int | None:
    """Open that process's descriptor, if it is within reach and is the memfd of this name."""
    if sys.platform != "linux" or not has_memfd():
        return None
    try:
        # O_PATH pins the file without opening it, so a device or a pipe is never touched.
        pinned = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{pinned}"
        if os.readlink(path) != f"/memfd:{name} (deleted)":
            return None
        if not stat.S_ISREG(os.fstat(pinned).st_mode):
            return None
        return os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_CLOEXEC)
    except OSError:
        return None
    finally:
        os.close(pinned)


def seal_size(fd: int) -> None:
    """Fix the size of a memfd for good. Raises `OSError` for any other file."""
    if sys.platform == "linux":
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    else:
        raise OSError(errno.ENOSYS, "this system cannot seal a file")


def may_shrink(fd: int) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    return True


def network_namespace() -> str:
    """The name of this thread's network namespace. Empty where there are none."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.readlink("/proc/thread-self/ns/net")
    return ""


# Files

_seeking = threading.Lock()  # only where there is no pread


def read_at(fd: int, view: memoryview, position: int) -> int:
    """Fill `view` from a position in a file, beside other threads. Returns the bytes read."""
    if sys.platform != "win32" and hasattr(os, "preadv"):
        return os.preadv(fd, [view], position)
    with _seeking, io.FileIO(fd, "r", closefd=False) as file:
        file.seek(position)
        return file.readinto(view)


def write_at(fd: int, pieces: list[memoryview], position: int) -> int:
    """Write at a position in a file, beside other threads. Returns the bytes written."""
    if sys.platform != "win32" and hasattr(os, "pwritev"):
        return os.pwritev(fd, pieces, position)
    with _seeking, io.FileIO(fd, "r+", closefd=False) as file:
        file.seek(position)
        return sum(file.write(piece) for piece in pieces)


def create_private_file(path: str) -> int:
    """Open a file that must not exist yet, to write it.

    Only its owner can read it, except on Windows, where it gets the permissions of its folder.
    """
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


# Descriptors and sockets


def descriptor_limit() -> int | None:
    """What `ulimit -n` says. None if there is no limit."""
    if sys.platform != "win32":
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit != resource.RLIM_INFINITY:
            return limit
    return None


def has_free_descriptors(count: int) -> bool:
    """Whether this process could open so many more. It opens none, so it starves no thread."""
    if (limit := descriptor_limit()) is None:
        return True
    # The system hands out the lowest free number, so the search from the top is short.
    for number in reversed(range(limit)):
        try:
            os.get_inheritable(number)
        except OSError:
            if (count := count - 1) <= 0:
                return True
    return False


@contextlib.contextmanager
def duplicate_socket(number: int) -> Iterator[socket.socket]:
    """A socket that stays open even if its owner closes it. Raises `OSError` if there is none."""
    copy = socket.dup(number)  # on Windows a socket is no file, and os.dup() does not know it
    try:
        # The flag stops Python from changing the blocking mode, which duplicates share.
        kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
        sock = socket.socket(type=kind, proto=0, fileno=copy)
    except OSError:
        socket.close(copy)
        raise
    with sock:
        yield sock


def socket_identity(number: int) -> object | None:
    """What tells this TCP socket from a later one with its number. None if it is no socket."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            status = os.fstat(number)
            return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
        with duplicate_socket(number) as sock:
            local = sock.getsockname()
            with contextlib.suppress(OSError):  # it listens, or its connection has ended
                return local, sock.getpeername()
            return local, None
    return None


class TcpInfo(NamedTuple):
    """The kernel's figures of one connection. Times are in seconds."""

    bytes_received: int
    packets_sent: int  # those with data, repeats included
    packets_resent: int
    round_trip: float  # lately, with the time that packets spend in queues
    least_round_trip: float


def tcp_info(sock: socket.socket) -> TcpInfo | None:
    """None on a system that does not say."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            round_trip, resent, received, least, sent = _TCP_INFO.unpack(info)
            return TcpInfo(received, sent, resent, round_trip / 1e6, least / 1e6)
    return None


def bind_shared(sock: socket.socket, host: str, port: int) -> None:
    """Bind to a port from which other sockets of ours may dial, even while one listens on it."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if not port:  # first, or the system might choose a port that is shared already
        sock.bind((host, port))
    if sys.platform != "win32":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if port:
        sock.bind((host, port))


def use_bbr(sock: socket.socket) -> bool:
    """Switch one socket to BBR, and say whether the system allowed that."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
            return True
    return False


def limit_unsent(sock: socket.socket, nbytes: int) -> None:
    """Have a socket take no more while about so many bytes wait for their first sending."""
    if (option := getattr(socket, "TCP_NOTSENT_LOWAT", None)) is not None:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, option, nbytes)


def wake_from(sock: socket.socket, nbytes: int) -> None:
    """Have a socket count as readable only with so many bytes, or once its connection has ended.

    Only Linux promises to make room for them first.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)


def send_pieces(sock: socket.socket, pieces: list[memoryview]) -> int:
    """One `send` of the pieces laid end to end. Returns the bytes that it took."""
    if sys.platform == "linux":  # a script may have made SIGPIPE fatal; on macOS ZeroMQ sees to it
        return sock.sendmsg(pieces[:_MOST_PIECES], (), socket.MSG_NOSIGNAL)
    if sys.platform != "win32":
        return sock.sendmsg(pieces[:_MOST_PIECES])
    # No sendmsg. A long piece goes by itself, and short ones are copied together.
    if len(pieces[0]) >= _JOINED_BYTES:
        return sock.send(pieces[0])
    return sock.send(b"".join(piece[:_JOINED_BYTES] for piece in _up_to_a_long_one(pieces)))


def _up_to_a_long_one(pieces: list[memoryview]) -> Iterator[memoryview]:
    for piece in pieces[:_MOST_PIECES]:
        yield piece
        if len(piece) > _JOINED_BYTES:
            return


def check_connected(sock: socket.socket) -> None:
    """Raise the `OSError` with which a non-blocking connect has ended, if any.

    Only Linux would also raise it from the first send. The others say "broken pipe" or "not
    connected" there, whatever the cause.
    """
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


def make_selector() -> selectors.BaseSelector:
    """A selector for any number of sockets."""
    return _BatchedSelector() if sys.platform == "win32" else selectors.DefaultSelector()


class _BatchedSelector(selectors.SelectSelector):
    """Gives `select` no more sockets at once than it takes on Windows.

    With more than one batch it sleeps only briefly, on the first, and may return nothing before its
    timeout. The caller's loop then comes back to look at all of them.
    """

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = list(self.get_map().values())
        if len(keys) <= _SELECT_LIMIT:
            return super().select(timeout)
        batches = [keys[at : at + _SELECT_LIMIT] for at in range(0, len(keys), _SELECT_LIMIT)]
        ready = [event for batch in batches for event in _select(batch, 0)]
        pause = _SELECT_TURN_SECONDS if timeout is None else min(timeout, _SELECT_TURN_SECONDS)
        return ready if ready or pause <= 0 else _select(batches[0], pause)


def _select(
    keys: list[selectors.SelectorKey], timeout: float
) -> list[tuple[selectors.SelectorKey, int]]:
    readers = [key.fd for key in keys if key.events & selectors.EVENT_READ]
    writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
    # Windows reports a connect that failed as exceptional, and not as writable.
    readable, writable, failed = select.select(readers, writers, writers, timeout)
    events = dict.fromkeys(readable, selectors.EVENT_READ)
    for fd in writable + failed:
        events[fd] = events.get(fd, 0) | selectors.EVENT_WRITE
    return [(key, events[key.fd]) for key in keys if key.fd in events]


# Signals and processes


def wait_in_slices(wait: Callable[[float | None], bool], timeout: float | None) -> bool:
    """`wait(timeout)`, which says whether its condition came about, in a way that Ctrl-C ends.

    On Windows no signal interrupts a wait for a lock, and so none for a queue, an event or a
    future. There the main thread waits for a moment at a time, and handlers run in between.
    """
    if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
        deadline = None if timeout is None else time.monotonic() + timeout
        while timeout is None or timeout > _SLICE_SECONDS:
            if wait(_SLICE_SECONDS):
                return True
            timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
    return wait(timeout)


# `_signal` is `signal` without the conversions to enums, which would add 0.1 ms to each step().
get_signal_handler: Callable[[int], object] = _signal.getsignal


def swap_signal_handler(number: int, handler: object) -> None:
    """Change only Python's handler. C code, such as faulthandler, may have put its own in front."""
    if sys.platform == "win32":
        _signal.signal(number, handler)
    else:
        sigaction, saved = _libc().sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
        sigaction(number, None, saved)
        try:
            _signal.signal(number, handler)
        finally:
            sigaction(number, saved, None)


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def signals_except(name: str) -> list[int]:
    """All of this system's signals but the one of that name, which it may lack."""
    return [int(n) for n in signal.valid_signals() if n != getattr(signal, name, None)]


def interrupt_main_thread(number: int) -> None:
    """Send it a signal. Except on Windows, that also ends a system call that it is blocked in."""
    main = threading.main_thread().ident
    if sys.platform != "win32" and main is not None:
        signal.pthread_kill(main, number)
    else:
        signal.raise_signal(number)


def after_fork_in_child(callback: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)
