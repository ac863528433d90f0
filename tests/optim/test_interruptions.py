"""Signals, slow updates and closing, in the places where they are most awkward."""

import faulthandler
import os
import signal
import threading
import time

import pytest
import torch

import zswarm
from tests.optim.kit import assert_same, network, sgd
from tests.waiting import until
from zswarm.optim.driver import signals
from zswarm.wire.training import Phase

methods = pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 1}])


@pytest.fixture
def handle():
    """Sets a signal's handler until the test ends."""
    before = {}

    def set_handler(number, handler):
        before.setdefault(number, signal.signal(number, handler))

    yield set_handler
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_when(condition, number):
    main = threading.get_ident()
    threading.Thread(target=lambda: (until(condition), signal.pthread_kill(main, number))).start()


def fail(*_):
    raise RuntimeError("from a handler")


@pytest.mark.parametrize("number", [signal.SIGCHLD, signal.SIGWINCH])
def test_any_handler_may_raise_in_a_waiting_step(yard, handle, number):
    peer = yard.peer(target_batch_size=4, min_group_size=2)
    handle(number, fail)
    signal_when(lambda: peer.phase is Phase.READY and peer.run.task is None, number)
    with pytest.raises(RuntimeError, match="from a handler"):
        peer.step()
    yard.peer(target_batch_size=4)
    peer.train_to(2)


def test_a_handler_that_another_installs_is_held_too_and_stays(yard, handle):
    peer = yard.peer(target_batch_size=4, min_group_size=2)
    seen = []

    def first(*_):
        signal.signal(signal.SIGUSR1, fail)
        signal_when(lambda: seen, signal.SIGUSR1)
        seen.append(True)

    handle(signal.SIGUSR1, first)
    signal_when(lambda: peer.phase is Phase.READY, signal.SIGUSR1)
    with pytest.raises(RuntimeError, match="from a handler"):
        peer.step()
    assert signal.getsignal(signal.SIGUSR1) is fail
    yard.peer(target_batch_size=4)
    peer.train_to(2)


def test_a_handler_of_c_code_in_front_of_pythons_survives_a_step(yard, handle, tmp_path):
    seen = []
    handle(signal.SIGUSR2, lambda *_: seen.append(True))
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
        try:
            yard.peer(target_batch_size=4).step()
            signal.raise_signal(signal.SIGUSR2)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert seen and os.path.getsize(tmp_path / "stacks")


@methods
def test_a_hung_optimizer_can_be_stopped_and_gives_no_checkpoint_meanwhile(
    yard, handle, monkeypatch, options
):
    monkeypatch.setattr(signals, "FORCE_AFTER", 0.05)
    peer, hung = yard.peer(**options), threading.Event()

    def hang(*_):
        hung.set()
        threading.Event().wait()

    peer.opt.wrapped.register_step_post_hook(hang)
    handle(signal.SIGUSR1, lambda *_: peer.opt.state_dict())
    signal_when(hung.is_set, signal.SIGUSR1)
    with pytest.raises(zswarm.ZswarmError, match="no whole state"):
        peer.step()


def test_a_state_from_after_an_update_that_broke_off_comes_with_a_warning(yard, caplog):
    peer = yard.peer(target_batch_size=4)
    hook = peer.opt.wrapped.register_step_post_hook(fail)
    with pytest.raises(RuntimeError):
        peer.step()
    peer.opt.state_dict()
    assert caplog.text.count("half stepped") == 1
    hook.remove()
    peer.step()
    peer.opt.state_dict()
    assert caplog.text.count("half stepped") == 1


class Slow(torch.optim.SGD):
    """Its own work takes longer than the timeouts below, with their slack."""

    def step(self):
        time.sleep(0.8)
        return super().step()

    def load_state_dict(self, state_dict):
        time.sleep(1.7)
        super().load_state_dict(state_dict)


def test_timeout_does_not_count_the_peers_own_work(yard):
    def slow(parameters):
        return Slow(parameters, lr=0.1)

    first = yard.peer(network(), slow, sync_every=1, timeout=0.7)
    first.step()
    assert first.opt.local_epoch == 1
    joiner = yard.peer(network(1), slow, sync_every=1, timeout=1.0)
    assert_same(first.model, joiner.model)


def test_close_on_the_io_thread_is_refused_whole(yard):
    peer = yard.peer(target_batch_size=4)

    def close(_):
        with pytest.raises(zswarm.ZswarmError, match="I/O thread"):
            peer.opt.close()

    peer.swarm.engine.query(close)
    peer.step()
    peer.opt.close()
    yard.peer(network(), sgd, peer.swarm, target_batch_size=4).train_to(1)
