"""The training runs whose checkpoints lie in files/. The recorded values depend on every line."""

import os

import torch
import torch.distributed as dist
from torch import nn

import zswarm

# The optimizer, its arguments, and the batches before the save. DiLoCo then has synced its first
# fragment but not its second, and has taken one more local step.
METHODS = {
    "optimizer": (zswarm.Optimizer, {"target_batch_size": 8, "max_grad_norm": 0.5}, 6),
    "diloco": (zswarm.DiLoCo, {"sync_every": 6, "fragments": 2}, 10),
}
BATCHES_AFTER = 9


def wave(seed, *shape):
    """Stands in for random numbers, which differ between versions of torch."""
    places = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(seed + places * places).float().reshape(shape)


def schedule(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Rank:
    """One process of a run. With a `rendezvous` file it is one of two FSDP2 ranks."""

    def __init__(self, method, seed, rank=0, rendezvous=None):
        kind, options, self.batches_before = METHODS[method]
        self.rank = rank
        # No bias before the norm: its gradient would be rounding noise, which AdamW magnifies.
        layers = [nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)]
        self.model = nn.Sequential(*layers)
        for index, parameter in enumerate(self.model.parameters()):
            parameter.data.copy_(wave(seed + index, *parameter.shape))
        if rendezvous is not None:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        self.swarm = zswarm.Swarm()
        self.opt = kind(
            self.swarm,
            torch.optim.AdamW(self.model.parameters(), lr=0.02, weight_decay=0.1),
            run_id="released",
            batch_size_per_step=4,
            model=self.model,
            scheduler=schedule,
            **options,
        )

    def train(self, batches):
        """Returns what the script can see after each of these batches."""
        seen = []
        for number in batches:
            x = wave(100 * self.rank + number, 4, 4)
            self.opt.zero_grad()
            nn.functional.mse_loss(self.model(x), x[:, :2] * x[:, 2:]).backward()
            self.opt.step()
            values = [whole(tensor).flatten() for tensor in self.model.state_dict().values()]
            seen.append(
                {
                    "local_epoch": self.opt.local_epoch,
                    "total_samples": self.opt.total_samples,
                    "lr": self.opt.param_groups[0]["lr"],
                    "model": torch.cat(values).double().round(decimals=7).tolist(),
                }
            )
        return seen

    def train_until_the_save(self):
        self.train(range(self.batches_before))

    def train_on(self):
        return self.train(range(self.batches_before, self.batches_before + BATCHES_AFTER))

    def save(self, path):
        torch.save(self.opt.state_dict(), path.format(rank=self.rank))

    def load(self, path):
        self.opt.load_state_dict(torch.load(path.format(rank=self.rank), weights_only=True))

    def head_after_an_empty_step(self):
        self.opt.step(batch_size=0)
        return self.opt.state_dict()["zswarm"]["history"]["head"]

    def samples(self):
        """Those that have a contributor's name, and all."""
        return sum(c.samples for c in self.opt.contributions.values()), self.opt.total_samples

    def close(self):
        self.swarm.close()


def start(launcher, stack, method, seed, rendezvous=None):
    """The workers of one run: a single one, or two ranks if there is a `rendezvous` file."""
    ranks = []
    for rank in range(1 if rendezvous is None else 2):
        options = {"method": method, "seed": seed, "rank": rank, "rendezvous": rendezvous}
        ranks.append(launcher.spawn("tests.release.runs:Rank", **options))
        stack.callback(ranks[-1].kill)
    return ranks
