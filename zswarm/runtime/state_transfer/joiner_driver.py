"""The receiving side of state transfer: stores the chunks that the joiner machine fetches."""

from __future__ import annotations

import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from zswarm.errors import ConfigError, ZswarmError
from zswarm.protocol.transfer.events import (
    CancelLoad,
    ChunkStored,
    CopyChunks,
    DropDownload,
    Load,
    Loaded,
    LoadFailed,
    LoadProgress,
    OpenDownload,
    StoreChunk,
    VersionChosen,
)
from zswarm.runtime.state_transfer.load_call import LoadCall
from zswarm.text import printable
from zswarm.wire.limits import MIB

if TYPE_CHECKING:
    from zswarm.runtime.engine import Engine
    from zswarm.runtime.futures import Cancellable
    from zswarm.runtime.state_transfer.progress import Progress
    from zswarm.runtime.state_transfer.source import LoadedState, StateSource
    from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy

# A donor states the size of its metadata. Real optimizer state stays well inside this bound:
# fp32 master weights, Adam and DiLoCo's two buffers on a bf16 model come to 11 times its size.
STATE_MULTIPLE = 16
STATE_EXTRA_BYTES = 1024 * MIB


class JoinerDriver:
    """Holds the memory of each download, and passes each load's outcome to its `LoadCall`.

    There is one for each swarm. `start` and `close` run on the caller's thread, and the `_on_...`
    methods on the I/O thread. Chunks are verified and stored in the engine's pool.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._calls: dict[str, LoadCall] = {}  # by prefix
        self._copies: dict[int, tuple[str, SnapshotCopy]] = {}  # by download, with its prefix
        self._numbers = itertools.count(1)
        self._stopped: BaseException | None = None
        engine.on(OpenDownload, self._on_open)
        engine.on(StoreChunk, self._on_store)
        engine.on(CopyChunks, self._on_copy)
        engine.on(DropDownload, self._on_drop)
        engine.on(VersionChosen, self._on_version)
        engine.on(LoadProgress, self._on_progress)
        engine.on(Loaded, self._on_loaded)
        engine.on(LoadFailed, self._on_failed)

    def start(
        self,
        prefix: str,
        source: StateSource,
        timeout: float | None,
        progress: Progress,
        donors: frozenset[str] | None,
        *,
        max_bytes: int | None = None,
        follows: bool = False,
        on_version: Callable[[tuple[int, ...]], object] | None = None,
    ) -> Cancellable[LoadedState]:
        """Begin a load. Raises `ConfigError` if the prefix has one already.

        Args:
            max_bytes: The largest state to accept. By default it follows from `source.nbytes`.
            follows: Keep the download until `close`, so that the next can be a difference. Its
                tensors must then stay as they are.
            on_version: Is told, on the I/O thread, which version the load begins to download.
        """
        # This loads torch, which must not happen on the I/O thread.
        importlib.import_module("zswarm.tensors.snapshot.joiner_copy")
        schema, direct = source.schema, self._engine.shared_memory
        limit = max_bytes or STATE_MULTIPLE * source.nbytes + STATE_EXTRA_BYTES
        number = next(self._numbers)
        load = Load(number, prefix, schema.state_digest, limit, timeout, donors, direct, follows)
        call = LoadCall(load, source, self._withdraw)
        call.on_version = on_version
        with self._lock:
            if self._stopped is not None:
                raise self._stopped
            if prefix in self._calls:
                raise ConfigError(
                    f"the state of '{printable(prefix)}' is being loaded already: "
                    "wait for that load, or cancel it"
                )
            self._calls[prefix] = call
            self._engine.post(load)
        return call.start(progress)

    def close(self, prefix: str) -> None:
        """Fail the prefix's load, if it has one, and drop the downloads that are kept."""
        with self._lock:
            call = self._calls.pop(prefix, None)
            self._post(CancelLoad(prefix, stop_following=True))
        if call is not None:
            call.end(ZswarmError(f"'{printable(prefix)}' was closed while it loaded its state"))

    def stop(self, error: BaseException) -> None:
        with self._lock:
            self._stopped = error
            calls, self._calls, self._copies = self._calls, {}, {}
        for call in calls.values():
            call.end(error)

    def _post(self, command: object) -> None:
        if self._stopped is None:
            self._engine.post(command)

    def _withdraw(self, call: LoadCall, cancel: bool) -> None:
        """Free the call's prefix for another load. With `cancel`, also stop the machine's load."""
        # Under the lock, so that the cancel cannot overtake the next load of the prefix.
        with self._lock:
            if self._calls.get(call.load.prefix) is call:
                del self._calls[call.load.prefix]
                if cancel:
                    self._post(CancelLoad(call.load.prefix))

    def _call(self, load: int) -> LoadCall | None:
        return next((call for call in self._calls.copy().values() if call.load.load == load), None)

    def _abort(self, prefix: str, error: BaseException) -> None:
        """Fail the prefix's load for a reason of our own, such as a lack of memory."""
        call = self._calls.get(prefix)
        if call is None:
            self._post(CancelLoad(prefix))
        else:
            self._withdraw(call, cancel=True)
            call.end(error)

    def _on_open(self, action: OpenDownload) -> None:
        from zswarm.tensors.snapshot.joiner_copy import SnapshotCopy

        previous = self._copies.get(action.previous, ("", None))[1]
        try:
            self._copies[action.download] = (action.prefix, SnapshotCopy(action.manifest, previous))
        except (OSError, OverflowError) as error:
            size, prefix = action.manifest.size // MIB, printable(action.prefix)
            reason = f"no memory for the {size} MiB state of '{prefix}': {error}"
            self._abort(action.prefix, ZswarmError(reason))

    def _on_store(self, action: StoreChunk) -> None:
        def store(copy: SnapshotCopy) -> list[bool]:
            return [copy.store(action.index, action.payload, action.packed, action.difference)]

        self._submit(action.download, [action.index], store)

    def _on_copy(self, action: CopyChunks) -> None:
        indices = action.indices
        self._submit(action.download, indices, lambda copy: copy.copy_from(action.handle, indices))

    def _submit(
        self, download: int, indices: Iterable[int], work: Callable[[SnapshotCopy], Iterable[bool]]
    ) -> None:
        self._engine.submit(functools.partial(self._store, download, indices, work))

    def _store(
        self, download: int, indices: Iterable[int], work: Callable[[SnapshotCopy], Iterable[bool]]
    ) -> None:
        if (found := self._copies.get(download)) is None:
            return
        prefix, copy = found
        try:
            for index, ok in zip(indices, work(copy), strict=True):
                self._post(ChunkStored(download, index, ok))
        except MemoryError as error:
            self._abort(prefix, error)

    def _on_drop(self, action: DropDownload) -> None:
        self._copies.pop(action.download, None)

    def _on_version(self, action: VersionChosen) -> None:
        if (call := self._call(action.load)) and call.on_version is not None:
            call.on_version(action.version)

    def _on_progress(self, action: LoadProgress) -> None:
        if call := self._call(action.load):
            call.progress = (action.done, action.total)

    def _on_loaded(self, action: Loaded) -> None:
        found, call = self._copies.pop(action.download, None), self._call(action.load)
        if found is not None and action.kept:
            found[1].previous = None
            self._copies[action.download] = found
        if found is not None and call is not None:
            call.progress = (found[1].manifest.size,) * 2
            call.end((action, found[1]))

    def _on_failed(self, action: LoadFailed) -> None:
        if call := self._call(action.load):
            call.end(action)
