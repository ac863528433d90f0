"""For drawn models, layouts, buffers and optimizers, a swarm equals one plain torch process.

The donor, the late joiner and the peer that resumes each draw their own layouts and kernels.
"""

import contextlib
import functools

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn, optim

from tests.optim.kit import (
    LOCKSTEP,
    Yard,
    acquainted,
    batch,
    joined,
    lockstep,
    plain_step,
)
from tests.optim.odd_tensors import assert_buffers, odd_buffers, through_a_file

# A large eps keeps the last bits of a gradient near 0 from deciding a whole step.
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": functools.partial(optim.AdamW, lr=0.02, eps=1e-3),
    "amsgrad": functools.partial(optim.Adam, lr=0.02, eps=1e-3, amsgrad=True),
    "adagrad": functools.partial(optim.Adagrad, lr=0.02, eps=1e-3),
    "nadam": functools.partial(optim.NAdam, lr=0.02, eps=1e-3),
    "rmsprop": functools.partial(optim.RMSprop, lr=0.005, eps=1e-2, momentum=0.5, centered=True),
}
CAN_FUSE = ("sgd", "adamw", "amsgrad", "adagrad")

designs = st.fixed_dictionaries(
    {
        "optimizer": st.sampled_from(list(OPTIMIZERS)),
        "diloco": st.booleans(),
        "dtype": st.sampled_from([torch.float32, torch.float64]),
        "width": st.integers(1, 40),  # the wider ones travel outside a snapshot's outline
        "tie": st.sampled_from(["none", "parameter", "storage"]),
        "extras": st.sets(st.sampled_from(["scalar", "empty", "complex", "unused", "frozen"])),
        "buffers": st.sets(st.sampled_from(list(odd_buffers(0))), max_size=6),
    }
)
machines = st.fixed_dictionaries(
    {
        "order": st.sampled_from([(0, 2, 3, 1), (0, 1, 2, 3), (3, 2, 1, 0)]),  # channels_last first
        "transposed": st.booleans(),
        "flat": st.booleans(),
        "kernel": st.sampled_from(["fused", "foreach", "loop"]),
    }
)
PLAIN = {"order": (0, 1, 2, 3), "transposed": False, "flat": False, "kernel": "loop"}


def laid_out(values, order):
    """The same values, with the dimensions in this order in memory."""
    return values.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


class Drawn(nn.Module):
    def __init__(self, design, machine, seed):
        super().__init__()
        generator, width = torch.Generator().manual_seed(seed), design["width"]
        random = functools.partial(torch.randn, generator=generator, dtype=design["dtype"])
        order = (1, 0) if machine["transposed"] else (0, 1)
        self.kernel = nn.Parameter(laid_out(random(width, 3, 2, 2) / 3, machine["order"]))
        self.up = nn.Parameter(laid_out(random(width, width) / width**0.5, order))
        self.down = nn.Parameter(laid_out(random(width, width) / width**0.5, order))
        if design["tie"] != "none":
            self.down = self.up if design["tie"] == "parameter" else nn.Parameter(self.up.data.t())
        parts = (random(2 * width + 2) / (2 * width**0.5)).split([2 * width, 2])
        head, bias = parts if machine["flat"] else map(torch.clone, parts)
        self.head, self.bias = nn.Parameter(head.view(width, 2)), nn.Parameter(bias)
        extras = {
            "scalar": random(()),
            "empty": random(0, 2),
            "complex": laid_out(torch.complex(random(2, 2), random(2, 2)), order),
            "unused": random(3),
            "frozen": torch.ones(2, 1, dtype=design["dtype"]).expand(2, 2),
        }
        for name in sorted(design["extras"]):
            self.register_parameter(name, nn.Parameter(extras[name], name != "frozen"))
        self.used = sorted(design["extras"] - {"unused"})
        self.register_buffer("mean", random(6))
        self.register_buffer("calls", torch.tensor(2**60 + seed))
        for name in sorted(design["buffers"]):
            self.register_buffer(f"odd_{name}", odd_buffers(seed)[name])

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.mean(0)
        self.calls += 1
        image = x.to(self.up).view(-1, 3, 2, 1).expand(-1, 3, 2, 2)
        hidden = nn.functional.conv2d(image, self.kernel).flatten(1).tanh()
        out = ((hidden @ self.up).tanh() @ self.down) @ self.head + self.bias
        return (out + sum(getattr(self, name).sum().real / 4 for name in self.used)).float()


def optimizer_for(design, machine):
    kernel, options = machine["kernel"], {"foreach": False}
    if kernel == "fused" and design["optimizer"] in CAN_FUSE and "complex" not in design["extras"]:
        options = {"fused": True}
    # Two parameters with one storage make the result depend on the order of the operations.
    elif kernel == "foreach" and design["tie"] != "storage":
        options = {"foreach": True}
    return functools.partial(OPTIMIZERS[design["optimizer"]], **options)


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # shrinking would start hundreds of swarms
    suppress_health_check=list(HealthCheck),
)
@given(designs, machines, machines, machines)
def test_a_swarm_with_a_late_joiner_and_a_resume_equals_one_process(design, first, late, resumed):
    reference = Drawn(design, PLAIN, seed=0)
    optimizer = optimizer_for(design, PLAIN)(reference.parameters())
    # With these settings, and with equal batches on all peers, DiLoCo is its inner optimizer.
    diloco = {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
    method = diloco if design["diloco"] else {"target_batch_size": 8}
    steps = iter(range(0, 100, 2))

    def start(machine, seed):
        model, inner = Drawn(design, machine, seed), optimizer_for(design, machine)
        return yard.peer(model, inner, patience=LOCKSTEP, **method)

    def step(*peers):
        seed = next(steps)
        halves = [batch(seed, 4), batch(seed + 1, 4)]
        plain_step(reference, optimizer, joined(*halves))
        shared = len(peers) == 2 and not design["diloco"]
        acquainted(*peers)
        lockstep(peers, halves if shared else [joined(*halves)] * len(peers))
        for peer in peers:
            ours, theirs = (
                {**dict(model.named_parameters()), "mean": model.mean, "calls": model.calls}
                for model in (peer.model, reference)
            )
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
            odd = {name: b for name, b in reference.named_buffers() if name.startswith("odd_")}
            assert_buffers(peer.model, odd)

    with contextlib.closing(Yard()) as yard:
        donor = start(first, seed=0)
        step(donor)
        step(donor)
        joiner = start(late, seed=1)
        step(donor, joiner)
        step(donor, joiner)
        saved = through_a_file(joiner.opt.state_dict())
    with contextlib.closing(Yard()) as yard:
        heir = start(resumed, seed=2)
        heir.opt.load_state_dict(saved)
        step(heir)
        assert heir.opt.local_epoch == 5
