"""The far side of `bench.processes`: import torch once, then fork a worker for each request.

This file and the actors also run in hivemind's environment, where zswarm is not installed.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import pkgutil
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from bench import netlab

_PR_SET_PDEATHSIG = 1


def serve(pipe: Connection) -> None:
    """Build an actor, and call its methods until told to close it."""
    pipe.send(os.getpid())
    actor = None
    while True:
        method, arguments = pipe.recv()
        try:
            if actor is None:
                if (namespace := arguments.pop("namespace")) is not None:
                    netlab.enter(namespace)
                actor, result = pkgutil.resolve_name(method)(**arguments), None
            else:
                result = getattr(actor, method)(**arguments)
        except Exception:
            pipe.send((False, traceback.format_exc()))
        else:
            pipe.send((True, result))
        if method == "close":
            return


def fork_workers(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                os.set_inheritable(descriptors[0], False)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                # No worker outlives the run, not even a stopped one.
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                serve(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    descriptor, checkout, *modules = sys.argv[1:]
    if checkout:  # PYTHONPATH would not do: the working directory, with its zswarm, comes first
        sys.path.insert(0, checkout)
    for module in modules:
        importlib.import_module(module)
    fork_workers(socket.socket(fileno=int(descriptor)))
