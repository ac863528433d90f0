"""Puts a run's weights into a model, whole or not at all, or names what does not fit."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn

from zswarm.errors import ConfigError, SchemaMismatchError
from zswarm.export.run_weights import RunTensor, RunWeights
from zswarm.optim.state import tensor_views
from zswarm.optim.state.model_layout import PLAIN_FLOATS, names_by_tensor
from zswarm.optim.state.module_state import ExtraEntries, sample_of
from zswarm.optim.state.replica import unwrapped
from zswarm.text import printable

_SHOWN = 3


class ModelWriter:
    """Looks the model's tensors up for each write, as a script may move or convert them.

    Raises:
        ConfigError: The model is not a module, is sharded, or has no values.
    """

    def __init__(self, model: nn.Module, run_id: str, check_frozen: bool) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        self._model, self._run_id, self._check_frozen = unwrapped(model), run_id, check_frozen
        self._tensors()

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in (*self._model.parameters(), *self._model.buffers()))

    def write(self, weights: RunWeights) -> None:
        """Raises SchemaMismatchError or ConfigError, and nothing has then changed."""
        own = self._tensors()
        if found := self._differences(weights, own):
            more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
            raise self._mismatch("; ".join(found[:_SHOWN]) + more)
        sent = [tensor for tensor in weights.tensors if tensor.pieces]
        writes = [(tensor, mine) for tensor in sent for mine in {own[n] for n in tensor.names}]
        for _, mine in writes:
            if tensor_views.repeats(mine):  # torch refuses to write to it
                with torch.inference_mode(mine.is_inference()):
                    mine.data = mine.detach().contiguous()
        # Tensors that were made in inference mode, as a server's often are, can only change in it.
        with torch.inference_mode(any(t.is_inference() for t in own.values())), torch.no_grad():
            if weights.extra_entries:
                self._load_extra_entries(weights)
            for tensor, mine in writes:
                tensor.write_to(mine)

    def _load_extra_entries(self, weights: RunWeights) -> None:
        """This runs the script's code, and so comes before any tensor is written."""
        try:
            with contextlib.ExitStack() as undo:
                ExtraEntries(self._model, ()).prepare(weights.extra_entries)(undo)
                undo.pop_all()
        except Exception as error:
            why = f"its extra state cannot be loaded: {printable(repr(error), 300)}"
            raise self._mismatch(why) from error

    def _mismatch(self, why: str) -> SchemaMismatchError:
        return SchemaMismatchError(
            f"the model does not fit the run '{self._run_id}': {why}.\n"
            "The model is untouched. Build it as the trainers do, or check run_id."
        )

    def _tensors(self) -> dict[str, Tensor]:
        model = self._model
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        for name, tensor in tensors.items():
            if tensor_views.is_sharded(tensor):
                raise ConfigError(
                    f"'{printable(name)}' is sharded, and a follower needs the whole model: build "
                    "it without fully_shard(). The run itself may be sharded."
                )
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ConfigError(
                    f"'{printable(name)}' has no values yet: move the model to a real device, or "
                    "run the lazy module once"
                )
        names = names_by_tensor(model)
        return {name: t for t in tensors.values() for name in names.get(id(t), ())}

    def _differences(self, weights: RunWeights, own: dict[str, Tensor]) -> list[str]:
        found: list[str] = []
        owners: dict[Tensor, str] = {}
        for tensor in weights.tensors:
            for name in tensor.names if tensor.pieces or self._check_frozen else ():
                if (mine := own.get(name)) is None:
                    found.append(f"'{printable(name)}' is in the run, but not here")
                elif why := _difference(tensor, mine):
                    found.append(f"'{printable(name)}' {why}")
                elif (first := owners.setdefault(mine, name)) not in tensor.names:
                    both = f"'{printable(name)}' is tied to '{printable(first)}'"
                    found.append(f"{both} here, but not in the run")
        known = {name for tensor in weights.tensors for name in tensor.names}
        return found + [
            f"'{printable(name)}' is here, but not in the run" for name in own if name not in known
        ]


def _difference(tensor: RunTensor, mine: Tensor) -> str | None:
    if tuple(mine.shape) != tensor.shape:
        return f"is {tuple(mine.shape)} here, {tensor.shape} in the run"
    if tensor_views.is_opaque(mine):
        return (
            "is sparse, quantized or wrapped here, and plain in the run" if tensor.pieces else None
        )
    for _, values in tensor.pieces:
        if values.dtype != mine.dtype and not {values.dtype, mine.dtype} <= set(PLAIN_FLOATS):
            return f"is {mine.dtype} here, {values.dtype} in the run"
    for box, theirs in tensor.samples:
        ours = sample_of(mine.detach()[box])
        if theirs.numel() and not _same_but_for_precision(ours, theirs):
            return (
                "is frozen, so the run does not send it, and has other values here "
                "(check_frozen=False allows this)"
            )
    return None


def _same_but_for_precision(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not {ours.dtype, theirs.dtype} <= set(PLAIN_FLOATS):
        return False
    formats = [torch.finfo(t.dtype) for t in (ours, theirs)] if ours.dtype != theirs.dtype else []
    step = max((each.eps for each in formats), default=0.0)
    floor = max((each.tiny for each in formats), default=0.0)
    return torch.allclose(ours.double(), theirs.double(), step, floor, equal_nan=True)
