"""Keeps torch from starting a team of OpenMP threads for each chunk.

A chunk is too small to share out, and every thread that calls torch gets a team of its own, whose
idle members spin and take cores from the network and from training. torch.set_num_threads() would
change the whole process. OpenMP's own setting belongs to the calling thread alone.
"""

from __future__ import annotations

import sys

import torch

from zswarm import system

# A look-up through torch's own library finds the OpenMP runtime that torch was linked with.
_set_num_threads = system.linked_function(sys.modules["torch._C"].__file__, "omp_set_num_threads")


def make_serial() -> int:
    """Make torch use only this thread, and return the thread count that `restore` needs."""
    threads = torch.get_num_threads()
    if threads > 1 and _set_num_threads is not None:
        _set_num_threads(1)
    return threads


def restore(threads: int) -> None:
    if threads > 1 and _set_num_threads is not None:
        _set_num_threads(threads)
