"""Uses zswarm on Linux with the restrictions of another system. tests/test_fallbacks.py runs it."""

import _thread
import contextlib
import ctypes
import errno
import importlib
import mmap
import os
import re
import select
import selectors
import signal
import socket
import stat
import sys
import threading
import time
import types
from pathlib import Path

import platformdirs  # noqa: F401  (it chooses its module for the real system)
import psutil  # noqa: F401  (it has a build of its own for each system, like torch and zmq)
import pytest
import torch
import zmq  # noqa: F401

import zswarm
from tests.waiting import until


def remove(module, pattern):
    for name in dir(module):
        if re.fullmatch(pattern, name):
            delattr(module, name)


def refusing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def without_proc():
    def hide(event, arguments):
        if event == "open" and str(arguments[0]).startswith("/proc/"):
            raise FileNotFoundError(errno.ENOENT, "no /proc")

    sys.addaudithook(hide)
    os.readlink = refusing(errno.ENOENT)


def sandbox():
    """As under a filter of system calls: Python has the functions, and the kernel refuses."""
    os.memfd_create = refusing(errno.ENOSYS)
    mmap.mmap = type("Unadvisable", (mmap.mmap,), {"madvise": refusing(errno.EINVAL)})


def beyond_linux(platform, failed_send):
    without_proc()
    remove(os, "memfd_create|MFD_.*|O_PATH|sched_.*|posix_.*|eventfd|pipe2")
    remove(mmap, "MADV_(REMOVE|.*HUGEPAGE)")
    remove(select, "epoll|EPOLL.*")
    remove(socket, "SOCK_NONBLOCK|SOCK_CLOEXEC|TCP_(?!NODELAY).*")

    class Vague(socket.socket):
        def send(self, *arguments):
            try:
                return super().send(*arguments)
            except ConnectionRefusedError:
                refusing(failed_send)()

    socket.socket = Vague
    # Only zswarm is told, as the libraries would look for their builds for that system.
    assert "zswarm.system" not in sys.modules
    sys.platform = platform
    importlib.import_module("zswarm.system").sys = types.SimpleNamespace(platform=platform)
    sys.platform = "linux"


def macos():
    selectors.DefaultSelector = selectors.PollSelector
    beyond_linux("darwin", errno.EPIPE)


def windows():
    def not_for_sockets(function, fstat=os.fstat):
        def call(fd):
            return refusing(errno.EBADF)() if stat.S_ISSOCK(fstat(fd).st_mode) else function(fd)

        return call

    def small_select(readers, writers, exceptional, timeout=None, real=select.select):
        if max(len(readers), len(writers)) > 512:
            raise ValueError("too many file descriptors in select()")
        return real(readers, writers, exceptional, timeout)

    os.fstat, os.dup = not_for_sockets(os.fstat), not_for_sockets(os.dup)
    select.select = small_select
    selectors.SelectSelector._select = staticmethod(small_select)
    selectors.DefaultSelector = selectors.SelectSelector
    sys.modules["fcntl"] = sys.modules["resource"] = None
    ctypes.CDLL = ctypes.PyDLL = refusing(errno.ENOENT)
    remove(os, "O_CLOEXEC|p(read|write)v?|fchmod|fork|register_at_fork|gete?uid|killpg")
    remove(mmap, "MADV_.*|MAP_.*|PROT_.*")
    remove(select, "poll|POLL.*")
    remove(signal, "SIG(?!INT|TERM|_).*|pthread_.*|setitimer|alarm")
    remove(socket, "MSG_DONTWAIT")
    beyond_linux("win32", errno.ENOTCONN)


def average_load_and_train(swarms):
    """Returns whether memory was shared."""
    base = torch.arange(2.0**21) % 1024
    tensors = [base.clone(), base + 2, torch.zeros_like(base)]
    pair = [zswarm.Averager(s, [t], prefix="p") for s, t in zip(swarms[:2], tensors, strict=False)]
    for _ in range(2):  # the first round finds out whether memory can be shared
        for pending in [averager.step(wait=False, timeout=60) for averager in pair]:
            pending.result()
    assert torch.equal(tensors[0], base + 1) and torch.equal(tensors[1], base + 1)
    shared = sum(swarm.stats()["shared_bytes_sent"] for swarm in swarms)

    zswarm.Averager(swarms[2], tensors[2:], prefix="p").load_state_from_peers(timeout=60)
    assert torch.equal(tensors[2], base + 1)

    def wrap(swarm, model):
        plain = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return zswarm.Optimizer(swarm, plain, model=model, run_id="run", target_batch_size=1)

    model, late = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    with wrap(swarms[0], model) as opt:
        while opt.local_epoch < 2:
            model(torch.ones(2)).sum().backward()
            opt.step(batch_size=1)
        with wrap(swarms[1], late) as joiner:
            joiner.load_state_from_peers(timeout=60)
            assert joiner.local_epoch == 2 and torch.equal(late.weight, model.weight)
    return shared > 0


def watch_idle_sockets(swarm, stack, count):
    """Whatever connects afterwards is beyond the first `count` sockets of the swarm's reactor."""
    idle = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(count)]
    reactor = swarm.engine.reactor
    swarm.engine.query(lambda _: [reactor.watch(sock.fileno(), lambda: None) for sock in idle])


def be_refused():
    with socket.socket() as closed, pytest.raises(zswarm.JoinError, match="connection refused"):
        closed.bind(("127.0.0.1", 0))
        zswarm.Swarm(f"127.0.0.1:{closed.getsockname()[1]}", join_timeout=0.5)


def drop_an_accepted_connection(swarm):
    """ZeroMQ cannot do that, so it takes the connection's own socket."""
    listener = swarm.engine.transport._listener
    with socket.create_connection((listener.bound.host, listener.bound.port), 5) as stranger:
        until(lambda: listener._ungreeted)
        swarm.engine.query(lambda _: [listener._drop(c) for c in list(listener._ungreeted)])
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(100):
                pass


def interrupt_waits(swarms):
    """`interrupt_main` leaves a wait for a lock undisturbed, as Ctrl-C does on Windows."""
    released = threading.Event()
    swarms[1].on("slow", lambda sender, value: released.wait(60))
    alone = zswarm.Averager(swarms[0], [torch.ones(1)], prefix="alone")
    for wait in (
        lambda: swarms[0].wait_for_peers(9, timeout=20),
        lambda: swarms[0].request(swarms[1].peer_id, "slow", None, timeout=20),
        lambda: alone.step(timeout=20),
        lambda: alone.step(wait=False, timeout=20).result(),
        lambda: alone.get_tensors().__enter__(),  # that step still has them
    ):
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            wait()
        assert time.monotonic() - began < 10, "it was interrupted only once it had timed out"
    released.set()


def main(restrictions):
    torch.optim.SGD([torch.zeros(1)]).step()  # finishes torch's imports
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if restrictions != "none":
        globals()[restrictions]()
    from zswarm.cli import main as command

    command(["keygen", "swarm.key"], standalone_mode=False)
    with contextlib.ExitStack() as sockets, contextlib.ExitStack() as stack:
        options = {"secret": Path("swarm.key")}
        swarms = [first := stack.enter_context(zswarm.Swarm(**options))]
        watch_idle_sockets(first, sockets, 520)
        drop_an_accepted_connection(first)
        for client in (True, False):
            peer = zswarm.Swarm(first.address, client_mode=client, **options)
            swarms.append(stack.enter_context(peer))
        for swarm in swarms:
            swarm.wait_for_peers(2, timeout=60)
        shared = average_load_and_train(swarms)
        be_refused()
        if restrictions == "windows":
            interrupt_waits(swarms)
    print("shared memory" if shared else "TCP")


if __name__ == "__main__":
    main(sys.argv[1])
