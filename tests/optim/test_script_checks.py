"""The warnings for a first port's mistakes, and their absence from correct scripts."""

import contextlib
import itertools
import logging
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.optim.kit import adam, batch, loss_of, network, together
from tests.optim.tally import loader_of, tally_peer, train

MISTAKES = RATE, CLIPPED, ENDED = "rate moves", "arrive clipped", "ended inside global step"


@pytest.fixture
def warned(caplog):
    def kinds():
        lines = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
        return [next((k for k in MISTAKES if k in line), line) for line in lines]

    return kinds


def set_rate(opt, position):
    for group in opt.param_groups:
        group["lr"] = 0.005 * (1 + math.cos(position / 61))


def backward(peer, seed):
    dtype = peer.model[0].weight.dtype
    peer.opt.zero_grad()
    loss_of(peer.model, [part.to(dtype) for part in batch(seed, 4)]).backward()


def ported(peer, batches=61, max_norm=0.25):
    """A loop in the manner of nanoGPT's, of which only the optimizer has been wrapped."""
    for iteration in range(batches):
        set_rate(peer.opt, iteration)
        backward(peer, peer.swarm.seed + iteration)
        nn.utils.clip_grad_norm_(peer.model.parameters(), max_norm)
        peer.opt.step()


def test_a_first_port_gets_each_warning_once_with_its_remedy(yard, warned, caplog):
    peer = yard.peer(inner=adam, target_batch_size=20)
    ported(peer, batches=601)
    peer.opt.close(), peer.swarm.close()
    assert warned() == [RATE, CLIPPED, ENDED]
    for remedy in ("from opt.local_epoch", "max_grad_norm=0.25", "step 121, after 601 batches"):
        assert remedy in caplog.text


def test_each_of_two_peers_is_warned(yard, warned):
    peers = yard.peers(2, inner=adam, target_batch_size=40)
    together(*(lambda peer=peer: ported(peer) for peer in peers))
    assert (warned().count(RATE), warned().count(CLIPPED)) == (2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_clipping_is_noticed_when_it_begins_late(yard, warned, dtype):
    peer = yard.peer(network().to(dtype), target_batch_size=8)
    for seed in range(80):
        backward(peer, seed)
        nn.utils.clip_grad_norm_(peer.model.parameters(), 0.1 if seed > 20 else 1e6)
        peer.opt.step()
    assert warned() == [CLIPPED]


def test_a_scheduler_that_the_script_steps_for_each_batch_is_noticed(yard, warned):
    peer = yard.peer(target_batch_size=12)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(peer.opt, 0.99)
    for _ in range(9):
        peer.step()
        scheduler.step()
    assert warned() == [RATE]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", ["by hand", "scheduler", "changed once"])
def test_a_correct_script_gets_no_warning(yard, warned, rate, dtype):
    options = {"target_batch_size": 24, "max_grad_norm": 0.25, "inner": adam}
    if rate == "scheduler":
        options["scheduler"] = lambda inner: torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    peers = [yard.peer(network().to(dtype), min_group_size=2, **options) for _ in range(2)]

    def script(peer):
        batches = 0
        while peer.opt.local_epoch < 25:
            batches += 1
            if rate == "by hand" or (rate, batches) == ("changed once", 5):
                set_rate(peer.opt, peer.opt.local_epoch)
            backward(peer, peer.swarm.seed + batches)
            peer.opt.step()

    together(*(lambda peer=peer: script(peer) for peer in peers))
    yard.close()
    assert not set(MISTAKES) & set(warned())


def test_one_gradient_that_is_repeated_does_not_look_clipped(yard, warned):
    peer = yard.peer(target_batch_size=40)
    backward(peer, 0)
    nn.utils.clip_grad_norm_(peer.model.parameters(), 0.25)
    while peer.opt.local_epoch < 2:
        peer.opt.step()
    assert warned() == []


@pytest.mark.parametrize(("batches", "expected"), [(60, []), (61, [ENDED])])
def test_diloco_may_schedule_and_clip_its_local_steps(yard, warned, batches, expected):
    peer = yard.peer(inner=adam, sync_every=5)
    ported(peer, batches)
    peer.swarm.close()
    assert warned() == expected


def test_a_peer_may_leave_a_run_that_has_an_end(yard, warned):
    peer = yard.peer(target_batch_size=20, max_steps=10)
    peer.step()
    peer.opt.close()
    assert warned() == []


def test_a_peer_with_a_loader_may_leave_before_the_first_global_step(yard, warned):
    peer = tally_peer(yard, 100)
    assert len(train(peer, itertools.islice(loader_of(peer), 2))) == 16
    peer.opt.close()
    assert warned() == []


def test_an_interrupt_is_no_mistake(yard, warned):
    peer = yard.peer(target_batch_size=20)
    with contextlib.suppress(KeyboardInterrupt), peer.swarm:
        peer.step()
        raise KeyboardInterrupt
    assert warned() == []


NEVER_CLOSED = """
from tests.optim.kit import Yard
Yard().peer(target_batch_size=20).step()
"""


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_a_script_that_never_closes_is_warned_at_exit_unless_it_has_failed(pytestconfig, ending):
    command = [sys.executable, "-c", NEVER_CLOSED + ending]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (ENDED in done.stderr, "ZeroDivisionError" in done.stderr) == (not ending, bool(ending))
