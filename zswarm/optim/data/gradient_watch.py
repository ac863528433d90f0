"""Tells from the gradients what a script has done with its batches, without reading a value."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle


class GradientWatch:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._watched = parameters
        self._seen: list[tuple[int, int]] = []
        self._hook: RemovableHandle | None = None
        self._passes = 0

    def changed(self) -> bool:
        """Whether a backward pass has run since the last call."""
        seen = self._seen
        self._seen = [(id(p.grad), p.grad._version) for p in self._watched if p.grad is not None]
        return bool(self._seen) and self._seen != seen

    def watch_few(self) -> None:
        """Once the script's habits are known, a few parameters will do, and cost less."""
        self._watched = [*self._parameters[:2], *self._parameters[-2:]]

    def count_passes(self) -> None:
        """This hooks every parameter, so it is for one step only."""
        if self._hook is None:
            self._passes = 0
            self._hook = register_multi_grad_hook(self._parameters, self._on_pass, mode="any")

    def stop_counting(self) -> int:
        """The backward passes since `count_passes`. 0 if none was seen, as under FSDP."""
        hook, self._hook = self._hook, None
        if hook is None:
            return 0
        hook.remove()
        return self._passes

    def _on_pass(self, _: object) -> None:
        self._passes += 1
