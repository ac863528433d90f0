"""What all peers of a run must have in common, and how a difference is told."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from torch import Tensor

from zswarm.optim import shards
from zswarm.optim.history import digest
from zswarm.optim.method import Method
from zswarm.optim.options import Options
from zswarm.optim.schedule import LOCAL_KEYS
from zswarm.optim.site import Site
from zswarm.text import printable

# Labels are for messages only: one peer may pass `model`, and so have names, and another not.
Clauses = list[tuple[str, str]]

_SHOWN = 3


def _layout(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


class Terms:
    """Making one is a collective call for the ranks of an FSDP site."""

    def __init__(self, method: Method, options: Options, site: Site, codecs: Sequence[str]) -> None:
        replica = method.replica
        groups = replica.optimizer.param_groups
        switches = {
            f"{key}={value}"
            for group in groups
            for key, value in group.items()
            if isinstance(value, bool) and value and key not in LOCAL_KEYS
        }
        settings = {
            "the optimizer": type(replica.optimizer).__name__,
            "the optimizer's switches": ", ".join(sorted(switches)) or "none",
            "the sizes of the parameter groups": [len(group["params"]) for group in groups],
            "the number of FSDP shards": site.shard[1],
            "max_group_size": options.max_group_size,
            "reduction": options.reduction,
            "compression": ", ".join(sorted(set(codecs))),
            **method.settings(),
        }
        names = [f"parameter '{name}'" for name in replica.names]
        buffers = [f"buffer '{name}'" for name in replica.buffer_names]
        self._sections: list[Clauses] = [
            [("the method", method.kind)],
            list(zip(names, map(_layout, replica.parameters), strict=True)),
            list(zip(buffers, map(_layout, replica.buffers()), strict=True)),
            [(label, str(value)) for label, value in settings.items()],
            [(f"the codec of {name}", codec) for name, codec in zip(names, codecs, strict=True)],
        ]
        self.digest = digest(*([value for _, value in part] for part in self._sections))
        self.frozen = ""
        if options.check_frozen:
            prints = site.gather_shards([shards.fingerprint([p]) for p in replica.frozen.values()])
            frozen = [
                (f"frozen parameter '{name}'", f"{_layout(p)} with hash {digest(*parts)[:12]}")
                for (name, p), *parts in zip(replica.frozen.items(), *prints, strict=True)
            ]
            self._sections.append(frozen)
            self.frozen = digest(*(value for _, value in frozen))

    def describe(self) -> bytes:
        return msgspec.msgpack.encode(self._sections)

    def difference(self, description: Any) -> str:
        """How another peer's describe() differs from ours."""
        try:
            theirs = msgspec.msgpack.decode(description, type=list[Clauses])
        except (msgspec.DecodeError, TypeError, UnicodeError):
            theirs = []
        for index, (here, there) in enumerate(zip(self._sections, theirs, strict=False)):
            found = [
                printable(f"{mine[0] or other[0]} is {mine[1]} here, {other[1]} there")
                for mine, other in zip_longest(here, there, fillvalue=("", "absent"))
                if mine[1] != other[1]
            ]
            if found:
                more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
                hint = " (check_frozen=False allows this)" if index == 5 else ""
                return "; ".join(found[:_SHOWN]) + more + hint
        return "it did not say how"
