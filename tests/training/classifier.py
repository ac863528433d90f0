"""A script that trains a classifier to its end, in a process of its own."""

import torch
from torch import nn

import zswarm
from tests.training.trainer import Trainer

STEPS = {"Optimizer": 40, "DiLoCo": 10}  # global ones


def labelled(count, seed):
    """Eight classes that overlap, so that the loss has a floor which a short run gets near."""
    centres = 0.7 * torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(8, (count,), generator=generator)
    return centres[classes] + torch.randn(count, 12, generator=generator), classes


class Classifier(Trainer):
    def open(self, method, run_id, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(12, 48), nn.Tanh(), nn.Linear(48, 8))
        options |= {"run_id": run_id, "model": self.model, "max_steps": STEPS[method]}
        if method == "Optimizer":
            inner = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.8)
            options |= {"target_batch_size": 512}
        else:
            inner = torch.optim.SGD(self.model.parameters(), lr=1.0)
            options |= {"sync_every": 12, "outer_lr": 1.0, "outer_momentum": 0.3}
        steps = STEPS[method] * options.get("sync_every", 1)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(inner, steps)
        self.opt = getattr(zswarm, method)(self.swarm, inner, scheduler=cosine, **options)

    def train(self, batch_size, scale):
        """Returns the held-out loss, who has contributed, and whether this peer was left out."""
        self._log.clear()
        data = torch.utils.data.TensorDataset(*labelled(100_000, seed=1))
        for x, y in zswarm.DataLoader(self.opt, data, batch_size, epochs=None):
            self.opt.zero_grad()
            (scale * nn.functional.cross_entropy(self.model(x), y)).backward()
            self.opt.step()
        x, y = labelled(20_000, seed=2)
        loss = nn.functional.cross_entropy(self.model(x), y).item()
        return loss, set(self.opt.contributions), any("left out" in line for _, line in self._log)
