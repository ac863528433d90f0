"""Describes what all peers of a run must have in common: the model's shapes and the settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from zswarm.optim.state import tensor_views
from zswarm.optim.state.hyperparameters import LOCAL_KEYS
from zswarm.optim.state.optimizer_list import name_of
from zswarm.optim.state.replica import UNFREEZING, Replica
from zswarm.protocol.training.history import digest
from zswarm.wire.training import ConfigSections


class RunConfig:
    """Args:
    settings: The arguments that must agree, by the names that errors give them.
    codecs: The name of each trainable parameter's codec.
    frozen_hashes: For each shard, the fingerprint of each frozen parameter. None if unchecked.

    Attributes:
        sections: For a peer that differs. Their labels are for messages only, since one peer may
            pass `model`, and so have names, and another not.
        digest, frozen: What `PeerProgress` carries.
    """

    def __init__(
        self,
        replica: Replica,
        kind: str,
        settings: Mapping[str, object],
        codecs: Sequence[str],
        frozen_hashes: list[list[str]] | None,
    ) -> None:
        groups = replica.optimizer.param_groups
        switches = {
            f"{key}={value}"
            for group in groups
            for key, value in group.items()
            if isinstance(value, bool) and value and key not in LOCAL_KEYS
        }
        settings = {
            "the optimizer": name_of(replica.optimizer),
            "the optimizer's switches": ", ".join(sorted(switches)) or "none",
            "the sizes of the parameter groups": [len(group["params"]) for group in groups],
            "compression": ", ".join(sorted(set(codecs))),
            **settings,
        }
        names = [f"parameter '{name}'" for name in replica.names]
        buffers = [f"buffer '{name}'" for name in replica.buffer_names]
        self.sections: ConfigSections = [
            [("the method", kind)],
            list(zip(names, map(_layout, replica.parameters), strict=True)),
            list(zip(buffers, map(_layout, replica.buffers()), strict=True)),
            [(label, str(value)) for label, value in settings.items()],
            [(f"the codec of {name}", codec) for name, codec in zip(names, codecs, strict=True)],
        ]
        self.digest = digest(*_values(self.sections))
        self.frozen = ""
        if frozen_hashes is not None:
            frozen = [
                (f"frozen {_role(p)} '{name}'", f"{_layout(p)} with hash {digest(*parts)[:12]}")
                for (name, p), *parts in zip(replica.frozen.items(), *frozen_hashes, strict=True)
            ]
            self.sections.append(frozen)
            self.frozen = digest(*(value for _, value in frozen))

    def advice(self, theirs: ConfigSections) -> str:
        """For a peer that trains more or fewer tensors, or has other frozen ones. Else empty."""
        if (
            len(theirs) == len(self.sections)
            and self.frozen
            and _values(theirs[:-1]) == _values(self.sections[:-1])
        ):
            return (
                ". If it is an EMA teacher, build the model with the same seed on all peers, and "
                "wrap before loading a checkpoint: it then travels once the script has changed it"
            )
        differs = len(theirs) > 1 and len(theirs[1]) != len(self.sections[1])
        return f". {UNFREEZING}" if differs else ""


def _values(sections: ConfigSections) -> list[list[str]]:
    return [[value for _, value in part] for part in sections]


def _layout(tensor: Tensor) -> str:
    return tensor_views.describe(() if tensor.is_nested else tensor.shape, tensor.dtype)


def _role(tensor: Tensor) -> str:
    return "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
