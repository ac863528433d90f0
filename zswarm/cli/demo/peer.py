"""One peer of the demo, in a process of its own."""

from __future__ import annotations

import hashlib
import time

import torch

from zswarm.cli.demo.model import LanguageModel, draw, read_text
from zswarm.cli.demo.processes import FINAL_MODEL, PROGRESS, STOP, FinalModel
from zswarm.optim import Optimizer
from zswarm.swarm import Swarm

BATCH, GLOBAL_BATCH = 16, 64


def run(name: str, address: str, parent_id: str) -> None:
    """Train until told to stop, and report to the peer `parent_id`. Never returns."""
    torch.set_num_threads(1)
    text, held_out = read_text()
    swarm = Swarm(address, name=name)
    torch.manual_seed(swarm.seed)
    model = LanguageModel()
    opt = Optimizer(
        swarm,
        torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95)),
        run_id="demo",
        target_batch_size=GLOBAL_BATCH,
        batch_size_per_step=BATCH,
        max_grad_norm=1.0,
        model=model,
        min_group_size=2,
    )
    while not swarm.get(STOP):
        opt.zero_grad()
        loss = model.loss(draw(text, BATCH, torch.default_generator))
        loss.backward()
        opt.step()
        opt.report(loss=loss)
        if (last := opt.last_round) is not None:
            names = [swarm.label(peer) for peer, samples in last.weights.items() if samples]
            swarm.send(parent_id, PROGRESS, [opt.local_epoch, loss.item(), names])

    reported = None
    while True:
        opt.step(batch_size=0)  # applies the steps that the others still take
        if reported != opt.local_epoch:
            reported = opt.local_epoch
            swarm.send(parent_id, FINAL_MODEL, [name, *describe(model, reported, held_out)])
        time.sleep(0.05)


@torch.no_grad()
def describe(model: LanguageModel, step: int, held_out: torch.Tensor) -> FinalModel:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    loss = model.loss(draw(held_out, 128, torch.Generator().manual_seed(0))).item()
    return FinalModel(step, digest, len(weights), loss, model.write("def ", 160))
