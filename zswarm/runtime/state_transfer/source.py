"""What state transfer needs from the owner of a state, and what a load returns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from zswarm.wire.schema import Schema


class StateSource(Protocol):
    """The tensors and metadata that state transfer reads and replaces.

    An averager's `TensorLock` is one, and the optimizers have their own. `reading` is called on a
    snapshot's thread, and `editing` and `apply` on a load's.
    """

    @property
    def schema(self) -> Schema:
        """The same for as long as the source lives."""

    @property
    def nbytes(self) -> int:
        """The size of the model, in the schema or in the metadata. It bounds a donor's state."""

    def version(self) -> tuple[int, ...]:
        """Up to four ints in [0, 2**62], read without a lock on any thread.

        It changes whenever the state does. All but the last int rank donors: greater is newer.
        """

    def reading(self) -> AbstractContextManager[tuple[tuple[int, ...], Sequence[Tensor], Any]]:
        """Block writers, and give the version, the tensors in schema order, and the metadata."""

    def editing(self, timeout: float | None) -> AbstractContextManager[object]:
        """Wait until `apply` would not block. `apply` is called inside, on the same thread.

        Raises `ZswarmTimeout`, saying who has the state, if that takes over `timeout` seconds.
        """

    def apply(self, version: tuple[int, ...], tensors: list[Tensor], metadata: Any) -> None:
        """Adopt a whole, verified state. Its tensors are on the CPU, and may be kept."""


@dataclass(frozen=True)
class LoadedState:
    """What `load_state_from_peers()` returns. A donor is a peer that gave part of the state.

    Attributes:
        metadata: The donors' metadata.
        donors: Their ids. The one that gave most comes first.
        version: The state's version at its donor.
        bytes_received: What this call moved, after compression and without resumed chunks.
        seconds: From the call until the state was applied.
        bytes_by_donor: How much of the state each donor gave, resumed chunks included.
    """

    metadata: Any = field(repr=False)
    donors: tuple[str, ...]
    version: tuple[int, ...]
    bytes_received: int
    seconds: float
    bytes_by_donor: dict[str, int]
