"""Builds the device of simulated.cpp, registers it with torch, and reads its counters."""

import contextlib
import ctypes
import dataclasses
import hashlib
import os
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import torch

_SOURCE = Path(__file__).with_suffix(".cpp")


@dataclasses.dataclass
class Counts:
    """A wait is a synchronize(), an item(), or a copy that is not both pinned and non-blocking."""

    uploads: int = 0
    downloads: int = 0
    unpinned_copies: int = 0
    waits: int = 0
    pinned_allocations: int = 0


_COUNTERS = [field.name for field in dataclasses.fields(Counts)]


class _State(ctypes.Structure):
    _fields_ = [(n, ctypes.c_int64) for n in (*_COUNTERS, "bytes", "peak_bytes", "refuse_float64")]


def _build():
    """Once for each source and torch. The result stays in torch's cache of extensions."""
    from torch.utils import cpp_extension

    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    name = f"zswarm_sim_{digest}"
    folder = Path(cpp_extension.get_default_build_root(), name)
    if not (library := folder / f"{name}.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
        with mock.patch.dict(os.environ, PATH=path):
            cpp_extension.load(
                name, [str(_SOURCE)], build_directory=str(folder), is_python_module=False
            )
    return ctypes.CDLL(str(library))


class SimulatedDevice:
    """Making one changes torch.accelerator for the rest of the process."""

    def __init__(self):
        torch.utils.rename_privateuse1_backend("sim")
        self._library = _build()
        self._state = _State.in_dll(self._library, "state")
        module = self._module = types.ModuleType("torch.sim")
        vars(module).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            device=lambda device: contextlib.nullcontext(),
            manual_seed_all=lambda seed: None,
            _is_in_bad_fork=lambda: False,
            get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
            synchronize=torch.accelerator.synchronize,
            Stream=torch.Stream,
            stream=_on_stream,
            current_stream=torch.accelerator.current_stream,
            max_memory_allocated=lambda device=None: self._state.peak_bytes,
            memory_allocated=lambda device=None: self._state.bytes,
            reset_peak_memory_stats=self._reset_peak,
        )
        torch._register_device_module("sim", module)
        torch.utils.generate_methods_for_privateuse1_backend()

    def _reset_peak(self, device=None):
        self._state.peak_bytes = self._state.bytes

    @contextlib.contextmanager
    def counting(self):
        """Yields what all threads did in the block. It is filled in as the block ends."""
        counts = Counts()
        before = {name: getattr(self._state, name) for name in _COUNTERS}
        yield counts
        for name in _COUNTERS:
            setattr(counts, name, getattr(self._state, name) - before[name])

    def threads(self):
        """The names of the live threads that have used the device since the last call."""
        used = self._library.was_used_by
        return {t.name for t in threading.enumerate() if used(ctypes.c_ulong(t.native_id or 0))}

    @contextlib.contextmanager
    def like_mps(self):
        """No float64 and no streams."""
        hidden = {n: vars(self._module).pop(n) for n in ("Stream", "stream", "current_stream")}
        self._state.refuse_float64 = True
        try:
            yield
        finally:
            self._state.refuse_float64 = False
            vars(self._module).update(hidden)


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
