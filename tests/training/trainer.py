"""A user's training script in a process of its own. It uses only zswarm's public API."""

import logging
import threading
import time
import traceback
from dataclasses import dataclass

import torch
from torch import nn

from bench.peers import start_gloo
from zswarm import Codec, DiLoCo, Optimizer, SparseLoCo, Swarm, ZswarmError

BATCH = 4
_BATCH_SECONDS = 0.01  # stands in for a real model's computation


@dataclass
class Step:
    """The state of a peer after a step() that changed its history."""

    at: float
    epoch: int
    head: str
    weights: list[float]  # under DiLoCo the run's, without local steps
    samples: dict[str, float]  # by contributor's id; empty after a load


@dataclass
class Call:
    """One call of step() that has ended."""

    seconds: float
    error: str | None  # the name of its class


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def loss_of(model, seed, epoch):
    """A peer repeats one batch within a global step, so a round's weights tell its gradient."""
    x = torch.randn(BATCH, 6, generator=torch.Generator().manual_seed(1000 * epoch + seed))
    return nn.functional.mse_loss(model(x), x[:, :2] + x[:, 2:4])


def momentum_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8, weight_decay=0.01)


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).tolist()


class Gate:
    """A place in the script at which a test makes it hang, or raise."""

    def __init__(self):
        self.open, self.blocking, self.error = threading.Event(), False, None
        self.open.set()

    def pass_through(self, *_):
        self.blocking = not self.open.is_set()
        self.open.wait()
        self.blocking = False
        error, self.error = self.error, None
        if error is not None:
            raise error


class GatedCodec(Codec):
    """Sends the values as they are. While its gate is shut, a round's transfer stalls."""

    name, lossless = "gated", True

    def __init__(self, gate):
        self._gate = gate

    def encode(self, values):
        self._gate.pass_through()
        return values.numpy().tobytes()

    def decode(self, payload, out):
        out.copy_(torch.frombuffer(bytearray(payload), dtype=out.dtype))


class Trainer:
    """The loop runs on a thread, so that the test can ask how it goes."""

    def __init__(self, seed, **options):
        self.seed, self.model = seed, network()
        self.swarm = Swarm(**options)
        self._steps, self._calls, self._log, self._crash = [], [], [], None
        self._gates = {place: Gate() for place in ("loop", "wrapped step", "codec")}
        self._before_step = lambda: None
        handler = logging.Handler()
        handler.emit = lambda record: self._log.append((record.levelname, record.getMessage()))
        logging.getLogger("zswarm.optim").addHandler(handler)
        logging.getLogger("zswarm.optim").setLevel(logging.INFO)

    def card(self):
        return self.swarm.peer_id, self.swarm.address

    def distribute(self, engine, rendezvous, rank):
        """Become one of the two ranks of a job. `engine` is "ddp" or "fsdp"."""
        start_gloo(f"file://{rendezvous}", "127.0.0.1", rank, 2)
        if engine == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))

    def open(self, **options):
        kind = DiLoCo if "sync_every" in options else Optimizer
        kind = SparseLoCo if "density" in options else kind
        options |= {"batch_size_per_step": BATCH, "model": self.model, "scheduler": schedule}
        if options.get("compression") == "gated":
            options["compression"] = GatedCodec(self._gates["codec"])
        inner = momentum_sgd(self.model)
        inner.register_step_pre_hook(self._gates["wrapped step"].pass_through)
        self.opt = kind(self.swarm, inner, run_id="run", **options)
        self._note_step()

    def inflate_second_output(self, factor):
        """Spoil the gradient of one number: the last bias of the last layer."""
        bias = list(self.model.parameters())[-1]

        def inflate():
            if hasattr(bias.grad, "to_local"):
                bias.grad.to_local().mul_(factor ** torch.distributed.get_rank())
            else:
                bias.grad[-1] *= factor

        self._before_step = inflate

    def hang(self, place):
        self._gates[place].open.clear()

    def hangs(self, place):
        return self._gates[place].blocking

    def release(self, place):
        self._gates[place].open.set()

    def raise_once(self, place):
        self._gates[place].error = ValueError(f"the script's own error in its {place}")

    def step(self, catch=ZswarmError):
        """Train on one batch, and return how step() ended."""
        self._gates["loop"].pass_through()
        self.opt.zero_grad()
        loss_of(self.model, self.seed, self.opt.local_epoch).backward()
        self._before_step()
        time.sleep(_BATCH_SECONDS)
        began, failure = time.monotonic(), None
        try:
            self.opt.step()
        except catch as error:
            failure = type(error).__name__
        self._calls.append(Call(time.monotonic() - began, failure))
        self._note_step()
        return self._calls[-1]

    def _note_step(self):
        state, result = self.opt.state_dict()["zswarm"], self.opt.last_round
        head = state["history"]["head"]
        if not self._steps or head != self._steps[-1].head:
            weights = state["outer"]["anchor"] if "outer" in state else state["parameters"]
            samples = {peer: n for peer, n in result.weights.items() if n} if result else {}
            self._steps.append(
                Step(time.monotonic(), self.opt.local_epoch, head, flat(weights.values()), samples)
            )

    def train_to(self, epoch):
        while self.opt.local_epoch < epoch:
            self.step()

    def start(self):
        threading.Thread(target=self._train_for_ever, daemon=True).start()

    def _train_for_ever(self):
        try:
            while True:
                self.step()
        except BaseException:
            self._crash = traceback.format_exc()

    def seen(self, what):
        """The "steps", the "calls" or the "log" of the logger zswarm.optim, so far."""
        assert self._crash is None, self._crash
        return list(getattr(self, f"_{what}"))

    def contributions(self):
        """The samples and the steps of each name, and `total_samples`."""
        counts = {name: (c.samples, c.steps) for name, c in self.opt.contributions.items()}
        return counts, self.opt.total_samples

    def weights(self):
        """This rank's own, with local steps."""
        return flat(self.opt.state_dict()["zswarm"]["parameters"].values())

    def save(self, path):
        torch.save(self.opt.state_dict(), path)

    def load(self, path):
        self.opt.load_state_dict(torch.load(path, weights_only=True))
        self._note_step()
