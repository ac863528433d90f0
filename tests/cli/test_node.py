import os
import signal
from pathlib import Path

import pytest
import torch

import zswarm
from tests.cli.kit import running
from tests.optim import kit
from tests.waiting import until
from zswarm.cli.auxiliary import assisting
from zswarm.net.secret import write_key_file
from zswarm.testing import local_swarm


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_makes_a_node_say_goodbye_and_exit_0(number):
    with running("node", "--name", "hub", "--dashboard", "0") as node:
        address = node.stdout.readline().strip()
        with zswarm.Swarm(address) as swarm:
            (hub,) = swarm.wait_for_peers(1)
            assert (hub.name, hub.role, hub.address) == ("hub", "node", address)
            node.send_signal(number)
            assert node.communicate()[1] == ""
            assert node.returncode == 0
            grave = until(lambda: swarm.engine.query(lambda me: me.view.dead.get(hub.peer_id)))
            assert grave.death.left


def test_the_line_to_paste_joins_and_does_not_show_the_secret(tmp_path):
    write_key_file(path := tmp_path / "swarm.key")
    with running("node", env={**os.environ, "ZSWARM_SECRET_FILE": str(path)}) as node:
        _, line = node.stdout.readline(), node.stdout.readline()
        assert "zswarm-key" not in line
        scope = {"zswarm": zswarm, "Path": Path}
        exec(line.removeprefix("Join with: "), scope)
        with scope["swarm"] as swarm:
            assert swarm.wait_for_peers(1)


@pytest.mark.parametrize("flag", ["--listen", "--dashboard"])
def test_a_port_in_use_is_named_with_exit_code_3(cli, flag):
    with zswarm.Swarm() as other:
        result = cli("node", flag, other.address.removeprefix("tcp://"))
    assert result.exit_code == 3
    assert "in use" in result.output


def average(swarms, prefix, size=5):
    tensors = [torch.full((size,), value) for value in (1.0, 3.0)]
    with (
        zswarm.Averager(swarms[0], tensors[:1], prefix=prefix, min_group_size=3) as one,
        zswarm.Averager(swarms[1], tensors[1:], prefix=prefix, min_group_size=3) as two,
    ):
        for step in [averager.step(wait=False, timeout=30) for averager in (one, two)]:
            step.result()
    assert all(tensor.eq(2).all() for tensor in tensors)


def offered(swarm):
    return {offer.prefix for peer in swarm.peers() for offer in peer.offers if offer.helper}


def test_an_aux_node_reduces_for_clients_of_each_prefix_and_of_a_run():
    with running("node", "--aux", "a", "--aux", "run") as node:
        address = node.stdout.readline().strip()
        with (
            zswarm.Swarm(address, client_mode=True) as one,
            zswarm.Swarm(address, client_mode=True) as two,
        ):
            average([one, two], "a")
            average([one, two], "a", size=70_000)
            options = {"target_batch_size": 8, "min_group_size": 2, "patience": kit.LOCKSTEP}
            peers = [kit.Yard().peer(swarm=swarm, **options) for swarm in (one, two)]
            kit.train_to(3, *peers)
            kit.assert_same(*(peer.model for peer in peers))
            assert len(peers[0].opt.last_round.peers) == 3
        node.terminate()
        assert node.wait() == 0


def test_prefixes_under_a_root_are_followed_and_retired_even_by_two_nodes():
    with local_swarm(4, clients=[2, 3]) as (hub, spare, *clients):
        with assisting(hub, ["run"], linger=0.05), assisting(spare, ["run"], linger=0.05):
            with zswarm.Averager(clients[0], [torch.zeros(1)], prefix="runner/x"):
                average(clients, "run/x")
                assert "runner/x" not in offered(clients[0])
            until(lambda: offered(clients[0]) == {"run"})
        until(lambda: not offered(clients[0]))


def test_idle_helpers_make_no_rounds_among_themselves():
    with (
        local_swarm(4) as (hub, spare, *peers),
        assisting(hub, ["a", "b"]),
        assisting(spare, ["a"]),
    ):
        average(peers, "b")
        until(lambda: hub.stats()["rounds"] == 1)
        assert spare.stats()["rounds"] == spare.stats()["steps_failed"] == 0


def test_an_error_is_logged_and_the_helper_goes_on(monkeypatch, caplog):
    errors, step = [zswarm.RoundError("first"), MemoryError("second")], zswarm.Averager.step

    def failing(self, **options):
        if self.mode is zswarm.Mode.AUX and errors:
            raise errors.pop()
        return step(self, **options)

    monkeypatch.setattr(zswarm.Averager, "step", failing)
    with local_swarm(3) as (hub, *peers), assisting(hub, ["a"]):
        average(peers, "a")
    assert "first" in caplog.text and "second" in caplog.text
