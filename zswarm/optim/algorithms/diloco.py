"""DiLoCo: local steps, and an outer Nesterov step on the mean of how far each peer has moved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from zswarm.errors import ConfigError
from zswarm.optim.algorithms.base import Algorithm
from zswarm.optim.algorithms.late_checks import LateChecks
from zswarm.optim.state import checkpoint, tensor_views, weight_probe
from zswarm.optim.state.flat_buffer import (
    FlatBuffer,
    buffer_slot,
    parameter_slot,
    read_buffers,
    write_buffers,
)
from zswarm.optim.state.replica import Replica
from zswarm.protocol.training.events import ModelState
from zswarm.protocol.training.step_due import LocalSteps
from zswarm.protocol.training.tasks import Update
from zswarm.text import printable
from zswarm.wire.training import History, RoundMetadata

_CPU = torch.device("cpu")


def split(sizes: Sequence[int], fragments: int) -> list[range]:
    """Runs of neighbouring tensors, none empty, each as near to an equal share as it can be."""
    ends = list(accumulate(sizes))
    cuts = [0]
    for fragment in range(1, fragments):
        goal = ends[-1] * fragment / fragments
        choices = range(cuts[-1] + 1, len(sizes) - (fragments - fragment) + 1)
        cuts.append(min(choices, key=lambda cut: abs(ends[cut - 1] - goal)))
    return list(map(range, cuts, [*cuts[1:], len(sizes)]))


def _sharing_memory(replica: Replica, parts: list[range]) -> set[int]:
    """The parameters that share memory with another. They have to sync together."""
    pairs = tensor_views.overlaps(replica.parameters)
    for pair in pairs:
        if not any(pair[0] in part and pair[1] in part for part in parts):
            first, second = (printable(replica.names[index]) for index in pair)
            raise ConfigError(
                f"parameters '{first}' and '{second}' share memory, but fall into different "
                "fragments. Tie them by using one Parameter in both places, or set fragments=1."
            )
    return {index for pair in pairs for index in pair}


@dataclass(frozen=True)
class Receipt:
    """How far this peer was when it staged a fragment."""

    steps: int
    samples: int | None = None  # None if it added nothing
    sent: list[Tensor] | None = None  # the fragment's weights then, if training could go on


class DiLoCoAlgorithm(Algorithm):
    """`anchor` is the run's one model. The model that trains is the anchor plus local progress."""

    kind = "diloco"
    donates_live_weights = False
    keeps_momentum: ClassVar[bool] = True

    def __init__(
        self,
        replica: Replica,
        sync_every: int,
        lr: float,
        momentum: float,
        fragments: int,
        overlap: int,
    ) -> None:
        super().__init__(replica)
        if fragments > len(replica.parameters):
            raise ConfigError(
                f"fragments is {fragments}, but the model has only {len(replica.parameters)} "
                "trainable tensors"
            )
        self.rule = LocalSteps(sync_every, fragments, overlap)
        self.scheduler_steps = sync_every
        self._sync_every, self._lr, self._momentum = sync_every, lr, momentum
        self._parts = split([p.numel() for p in replica.parameters], fragments)
        self._sharing = _sharing_memory(replica, self._parts)
        slots = list(map(parameter_slot, replica.names, replica.weights()))
        groups = [[slots[index] for index in part] for part in self._parts]
        groups[-1] += map(buffer_slot, replica.buffer_names, replica.buffers())
        self.buffers = [FlatBuffer(group) for group in groups]
        self.anchor = [torch.empty(slot.shape, dtype=slot.dtype, device=_CPU) for slot in slots]
        self._velocity = [torch.zeros_like(tensor) for tensor in self.anchor if self.keeps_momentum]
        self._steps = self._samples = 0  # of this peer, in all
        self._steps_synced = 0
        self._samples_synced = [0] * fragments
        self._staged: Receipt | None = None
        self._unchecked: LateChecks[tuple[int, int]] = LateChecks()  # each batch's size and number
        self.adopt_weights()

    def settings(self) -> dict[str, object]:
        return {
            "sync_every": self._sync_every,
            "outer_lr": self._lr,
            "outer_momentum": self._momentum,
            "fragments": len(self._parts),
        }

    def model_state(self) -> ModelState:
        samples = tuple(self._samples - synced for synced in self._samples_synced)
        steps = self._steps - self._steps_synced
        return ModelState(self.replica.history, samples, steps, self._report_bad_batches())

    def probed_names(self) -> list[list[str]]:
        return [self.replica.names[part.start : part.stop] for part in self._parts]

    def take_batch(self, gradients: list[Tensor | None], size: int, number: int) -> None:
        replica = self.replica
        with replica.lock:
            # Counted first: a step that raises may have moved weights, and all ranks count alike.
            replica.edits += 1
            self._steps += 1
            self._samples += size
            # Only a wait could tell the host to skip the step, so a bad batch steps on zeros.
            bad = self._unchecked.start((size, number), gradients) if self._checks_late else None
            if bad is not None:
                for p in replica.parameters:
                    if (grad := p.grad) is not None:
                        _clear_if(bad, p, grad)
            replica.optimizer.step()
            replica.schedule.step()

    def _take_back_bad_batches(self) -> None:
        """Before the totals are noted anywhere."""
        for (size, number), bad in self._unchecked.finish():
            if bad:
                self._steps -= 1
                self._samples -= size
                self._note_bad_batch(number)

    def prepare_round(
        self, tip: History, contribute: bool, training_goes_on: bool
    ) -> RoundMetadata:
        replica, fragment = self.replica, self.rule.fragment(tip)
        part, views = self._parts[fragment], self.buffers[fragment].views
        with replica.lock:
            self._take_back_bad_batches()
            if fragment == len(self._parts) - 1:
                read_buffers(self._copier, replica.buffers(), views[len(part) :])
            samples = self._samples - self._samples_synced[fragment]
            probe = b""
            if contribute and tip.step % weight_probe.PROBE_EVERY == 0:
                probe = weight_probe.probe(self.anchor[part.start : part.stop])
            if not contribute or not samples:
                self._staged = Receipt(self._steps)
                return RoundMetadata(probe=probe)
            weights = replica.weights()[part.start : part.stop]
            sent = self._copier.on_host(weights, copy=True) if training_goes_on else None
            if sent is None and self._used_devices:
                self._copier.download(weights, views[: len(part)])
                weights = views
            for index, view, own in zip(part, views, sent or weights, strict=False):
                torch.sub(self.anchor[index], own.to(view), out=view)
                self._arrange(view)
            self._staged = Receipt(self._steps, self._samples, sent)
            return RoundMetadata(samples=samples, probe=probe)

    def staged_norm(self, tip: History, samples: int) -> float:
        """For one local step, since a fast peer has moved further."""
        # The steps of a checkpoint count, although this process has taken none.
        steps = samples * self._steps / self._samples if self._samples else self._sync_every
        return super().staged_norm(tip, samples) / max(steps, 1)

    def commit(self) -> Receipt | None:
        staged, self._staged = self._staged, None
        return staged

    def apply(self, update: Update, flats: list[Tensor] | None, receipt: Receipt) -> None:
        replica, fragment = self.replica, self.rule.fragment(update.parent)
        part = self._parts[fragment]
        views = self.buffers[fragment].views_of(flats)
        self._take_back_bad_batches()
        self._steps_synced = max(self._steps_synced, receipt.steps)
        if receipt.samples is not None:
            self._samples_synced[fragment] = receipt.samples
        # Local steps that the round did not carry stay on top of its result.
        moved = self._samples != self._samples_synced[fragment]
        live, anchors = (
            replica.weights()[part.start : part.stop],
            self.anchor[part.start : part.stop],
        )
        weights = self._copier.on_host(live) if moved else anchors
        if moved:  # or a parameter would take the outer step of its twin for its own progress
            shared = (index in self._sharing for index in part)
            weights = [w.clone() if copy else w for w, copy in zip(weights, shared, strict=True)]
        for place, (index, anchor, own) in enumerate(zip(part, anchors, weights, strict=True)):
            if moved:
                base = anchor if receipt.sent is None else receipt.sent[place].to(anchor)
                progress = own.to(anchor) - base
            anchor.sub_(self._outer_direction(index, views[place]).mul_(self._lr))
            if moved:
                own.copy_(progress.add_(anchor))
        self._copier.upload(weights, live)
        if fragment == len(self._parts) - 1:
            write_buffers(self._copier, replica.buffers(), views[len(part) :])

    def _arrange(self, pseudo_gradient: Tensor) -> None:
        """Put one parameter's pseudo-gradient in the order in which it travels, in place."""

    def _outer_direction(self, index: int, mean: Tensor) -> Tensor:
        """A new tensor with the Nesterov step of one parameter, before the rate.

        No fused multiply-add: separate operations round alike on all hardware, and so the anchors
        of all peers stay the same bit for bit.
        """
        velocity = self._velocity[index].mul_(self._momentum).add_(mean)
        return velocity.mul(self._momentum).add_(mean)

    def discard(self) -> None:
        """Local progress is in the weights, where it stays until they are replaced."""

    def drop_progress(self) -> None:
        self._copier.upload(self.anchor, self.replica.weights())
        self.replica.edits += 1
        self._forget_local_steps()

    def adopt_weights(self) -> None:
        self._copier.download(self.replica.weights(), self.anchor)
        self._forget_local_steps()

    def _forget_local_steps(self) -> None:
        self._unchecked.forget()
        self._steps_synced, self._samples_synced = self._steps, [self._samples] * len(self._parts)

    def show_anchor(self) -> None:
        """Put the anchor in the model, while rounds and checkpoints still see our own weights."""
        with self.replica.lock:
            live = self.replica.weights()
            self.replica.set_aside = self._copier.on_host(live, copy=True)
            self._copier.upload(self.anchor, live)

    def hide_anchor(self) -> None:
        """Undo `show_anchor`, if it has happened."""
        with self.replica.lock:
            own, self.replica.set_aside = self.replica.set_aside, None
            if own is not None:
                self._copier.upload(own, self.replica.weights())

    def save(self, for_joiner: bool) -> dict[str, Any]:
        names = self.replica.names
        anchor = dict(zip(names, self.anchor, strict=True))
        outer: dict[str, Any] = {"velocity": dict(zip(names, self._velocity, strict=False))}
        if for_joiner:  # it starts from the anchor: our local progress is for us to contribute
            return {"parameters": anchor, "fingerprint": None, "outer": outer}
        self._take_back_bad_batches()
        outer["anchor"] = anchor
        outer["steps"] = self._steps - self._steps_synced
        outer["samples"] = [self._samples - synced for synced in self._samples_synced]
        # Weights that the script has changed in place are local progress, and replace no anchor.
        return {"outer": outer, "fingerprint": self.replica.unverified}

    def check(self, saved: dict[str, Any]) -> None:
        outer, names = saved["outer"], self.replica.names
        moving = names[: len(self._velocity)]
        checkpoint.check_tensors("outer momentum", outer["velocity"], moving, self._velocity)
        if "anchor" in outer:
            checkpoint.check_tensors("parameter", outer["anchor"], names, self.anchor)
            if not all(type(n) is int and n >= 0 for n in (outer["steps"], *outer["samples"])):
                raise ValueError("the counts of local steps")
            if len(outer["samples"]) != len(self._parts):
                raise ConfigError(
                    f"the checkpoint has {len(outer['samples'])} fragments, and this optimizer "
                    f"has {len(self._parts)}: resume with the same number"
                )

    def load(self, saved: dict[str, Any]) -> None:
        outer = saved["outer"]
        sources = [*outer.get("anchor", saved["parameters"]).values(), *outer["velocity"].values()]
        for mine, theirs in zip([*self.anchor, *self._velocity], sources, strict=True):
            mine.copy_(theirs)
        self._unchecked.forget()
        # The totals never go back, so receipts in the backlog keep their meaning.
        self._steps_synced = self._steps - outer.get("steps", 0)
        unsynced = outer.get("samples", [0] * len(self._parts))
        self._samples_synced = [self._samples - count for count in unsynced]


def _clear_if(bad: Tensor, parameter: Tensor, grad: Tensor) -> None:
    """In place where that is possible, to need no memory."""
    if grad.is_sparse:
        grad = parameter.grad = grad.coalesce()
        grad.values().masked_fill_(bad, 0)
    elif grad.stride() == parameter.stride():
        grad.masked_fill_(bad, 0)
    else:
        parameter.grad = grad.masked_fill(bad, 0)
