"""The averagers of one rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from zswarm.averager import Averager
from zswarm.errors import ZswarmError
from zswarm.optim.method import Method
from zswarm.optim.options import Options
from zswarm.optim.scratch import Scratch
from zswarm.optim.site import Site
from zswarm.results import GroupRules
from zswarm.tensors.codecs import Codec
from zswarm.tensors.compression import Compression, as_codec

if TYPE_CHECKING:
    from zswarm.swarm import Swarm

_SPEAKS_FOR_ALL = ("none", "lz4")  # lossless, so a flat tensor can stand for its slots


def choose_codecs(method: Method, compression: Compression) -> dict[str, Codec]:
    """The codec of each parameter."""
    replica = method.replica
    if callable(compression) and not isinstance(compression, Codec | type):
        return {
            name: as_codec(compression(name, p.numel()), f"compression for '{name}'")
            for name, p in zip(replica.names, replica.parameters, strict=True)
        }
    return dict.fromkeys(replica.names, as_codec(compression))


class Lanes:
    """Each fragment has a lane with the user's codecs and reduction, and one that takes the exact
    mean, for what must not be rounded twice. FSDP sites also have a lane without tensors.
    """

    def __init__(
        self, swarm: Swarm, method: Method, options: Options, site: Site, codecs: dict[str, Codec]
    ) -> None:
        self._swarm, self._options, self._site = swarm, options, site
        self._scratches = method.scratches
        self._all: list[Averager] = []
        self._lanes: list[tuple[Averager, Averager]] = []
        self._backup: tuple[int, list[Tensor], list[Tensor] | None] | None = None
        self._lossy = not all(codec.lossless for codec in codecs.values())
        site.obey(back_up=self._back_up, conclude=self._conclude, mirror=self._mirror)
        try:
            self.roll_call = self._open("sites", []) if site.sharded and site.rank == 0 else None
            for fragment, scratch in enumerate(self._scratches):
                self._lanes.append(self._open_pair(f"{fragment}.{site.shard[0]}", scratch, codecs))
        except BaseException:
            self.close()
            raise

    def _open_pair(
        self, name: str, scratch: Scratch, codecs: dict[str, Codec]
    ) -> tuple[Averager, Averager]:
        reduction = self._options.reduction
        names = {codec.name for codec in codecs.values()}
        if len(names) == 1 and (only := names.pop()) in _SPEAKS_FOR_ALL:
            first = self._open(name, scratch.flats, only, reduction)
            if reduction == "mean":
                return first, first
        else:

            def choose(index: str, size: int) -> str | Codec:
                slot = scratch.slots[int(index)]
                return "none" if slot.buffer else codecs[slot.name]

            first = self._open(name, scratch.views, choose, reduction, self._lossy)
        return first, self._open(f"{name}/exact", scratch.flats)

    def _open(
        self,
        name: str,
        tensors: list[Tensor],
        compression: str | Callable[[str, int], str | Codec] = "none",
        reduction: str = "mean",
        error_feedback: bool = False,
    ) -> Averager:
        self._all.append(
            Averager(
                self._swarm,
                tensors,
                prefix=f"{self._options.run_id}/{name}",
                min_group_size=1,
                compression=compression,
                reduction=reduction,
                error_feedback=error_feedback,
                allow_state_sharing=False,
            )
        )
        return self._all[-1]

    def lane(self, fragment: int, exact: bool) -> Averager:
        try:
            return self._lanes[fragment][exact]
        except IndexError:
            raise ZswarmError(f"the optimizer of '{self._options.run_id}' is closed") from None

    def forget_residuals(self) -> None:
        for first, _ in self._lanes if self._lossy else ():
            first.residual = None

    def _back_up(self, fragment: int) -> None:
        """A step of several rounds can fail after its first has replaced our contribution."""
        residual = self.lane(fragment, False).residual
        self._backup = fragment, self._scratches[fragment].copy(), residual

    def _conclude(self, committed: bool) -> None:
        backup, self._backup = self._backup, None
        if backup is not None and not committed:
            fragment, flats, residual = backup
            for flat, saved in zip(self._scratches[fragment].flats, flats, strict=True):
                flat.copy_(saved)
            if self._lossy:
                self.lane(fragment, False).residual = residual

    def _mirror(
        self,
        fragment: int,
        exact: bool,
        round_id: str,
        weight: float,
        sites: Mapping[str, tuple[str, ...]],
    ) -> list[str]:
        """Average this rank's shard with the same rank of exactly these sites.

        Returns what went wrong on any rank of this site.
        """
        rank = self._site.rank
        rules = GroupRules(
            key=round_id,
            expect=[ranks[rank] for ranks in sites.values()],
            min_size=1,
            exact=True,
            matchmaking_time=2 * self._swarm.peer_timeout,
        )
        trouble = ""
        try:
            self.lane(fragment, exact).step(weight=weight, rules=rules)
        except ZswarmError as error:
            trouble = f"rank {rank}: {error}"
        return [text for text in self._site.gather(trouble) if text]

    def close(self) -> None:
        while self._all:
            self._all.pop().close()
        self._lanes.clear()
        self._backup = None
