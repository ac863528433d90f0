"""One peer of the demo, in a process of its own."""

from __future__ import annotations

import hashlib
import threading

import torch

from zswarm.cli.demo.model import LanguageModel, read_text
from zswarm.cli.demo.processes import FINAL_MODEL, LAST_STEP, PROGRESS, FinalModel
from zswarm.optim import DataLoader, Optimizer
from zswarm.swarm import Swarm

BATCH, GLOBAL_BATCH = 16, 64


def run(name: str, address: str, parent_id: str) -> None:
    """Train until the run has ended, and report to the peer `parent_id`. Never returns."""
    torch.set_num_threads(1)
    samples, held_out = read_text()
    swarm = Swarm(address, name=name)
    torch.manual_seed(swarm.seed)
    model = LanguageModel()
    opt = Optimizer(
        swarm,
        torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95)),
        run_id="demo",
        target_batch_size=GLOBAL_BATCH,
        max_grad_norm=1.0,
        model=model,
        min_group_size=2,
    )
    for windows in DataLoader(opt, samples, BATCH, epochs=None):
        opt.zero_grad()
        loss = model.loss(windows)
        loss.backward()
        opt.step()
        opt.report(loss=loss)
        if (last := opt.last_round) is not None:
            names = [swarm.label(peer) for peer, weight in last.weights.items() if weight]
            swarm.send(parent_id, PROGRESS, [opt.local_epoch, loss.item(), names])
        # The demo runs for a time, so the peers learn of their last step only near the end.
        if opt.max_steps is None:
            opt.max_steps = swarm.get(LAST_STEP)
    opt.close()
    swarm.send(parent_id, FINAL_MODEL, [name, *describe(model, opt.local_epoch, held_out)])
    threading.Event().wait()


@torch.no_grad()
def describe(model: LanguageModel, step: int, held_out: torch.Tensor) -> FinalModel:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    loss = model.loss(held_out[:: -(-len(held_out) // 128)]).item()
    return FinalModel(step, digest, len(weights), loss, model.write("def ", 160))
