import json
import signal
import socket

import pytest
import torch

import zswarm
from tests.cli.kit import await_records, publish, running
from tests.optim import kit
from tests.waiting import until
from zswarm.testing import local_swarm


def test_the_table_shows_peers_progress_loss_and_rounds(cli):
    with local_swarm(2, clients=[1]) as swarms:
        averagers = [zswarm.Averager(swarm, [torch.ones(9)], prefix="net") for swarm in swarms]
        for step in [averager.step(wait=False) for averager in averagers]:
            step.result()
        for swarm in swarms:
            publish(swarm)
        await_records(swarms[0], 2)
        result = cli("status", "--peers", swarms[0].address)
    rows = [line.split() for line in result.output.splitlines()]
    assert result.exit_code == 0
    assert result.output.startswith(
        "run: step 3, 2 peers, 200 samples/s, loss 1 (4 at step 1), [#####...............] 32/128"
    )
    assert ["peer-0", "node", "training", "3", "100", "1"] in [row[:6] for row in rows]
    assert ["peer-1", "client", "training"] in [row[:3] for row in rows]
    assert ["net", "2"] in [row[2:4] for row in rows]
    assert "observer" not in result.output


def test_terminal_controls_from_peers_stay_text():
    with zswarm.Swarm(name="\x1b[2J\nname\u202e") as swarm:
        publish(swarm, run_id="\x1b]0;run\x07é", state="waiting", waiting="\x9b2Jwhy\r")
        with running("status", "--peers", swarm.address, env={"PYTHONIOENCODING": "ascii"}) as cli:
            output = cli.communicate()[0]
    assert output.replace("\n", "").isprintable()
    assert r"\x1b[2J\nname\u202e" in output and r"\x1b]0;run\x07\xe9" in output
    assert r"\x9b2Jwhy\r" in output


def test_watch_prints_a_line_of_json_for_each_look_and_never_counts_toward_a_group():
    with local_swarm(2) as swarms:
        flags = ["--peers", swarms[0].address, "--watch", "--json", "--interval", "0.1"]
        with running("status", *flags) as watcher:
            assert json.loads(watcher.stdout.readline())["runs"] == []
            averagers = [
                zswarm.Averager(swarm, [torch.ones(1)], prefix="net", matchmaking_time=600)
                for swarm in swarms
            ]
            for step in [averager.step(wait=False, timeout=30) for averager in averagers]:
                assert len(step.result().peers) == 2
            until(lambda: json.loads(watcher.stdout.readline())["rounds"])
            watcher.send_signal(signal.SIGINT)
            assert watcher.communicate()[1] == ""
            assert watcher.returncode == 0


def test_an_address_where_nothing_listens_is_named(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = cli("status", "--peers", address, "--join-timeout", 1)
    assert result.exit_code == 3
    assert f"{address}: connection refused" in result.output


def test_a_frozen_peer_is_named_and_so_is_a_killed_one(cli):
    with zswarm.Swarm() as swarm, running("node", "--peers", swarm.address, "--name", "ice") as ice:
        address = ice.stdout.readline().strip()
        swarm.wait_for_peers(1)
        ice.send_signal(signal.SIGSTOP)
        assert f"ice at {address} is unreachable" in cli("status", "--peers", swarm.address).output
        ice.kill()
        until(lambda: not swarm.peers())
        assert "lost         ice is gone" in cli("status", "--peers", swarm.address).output


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_a_straggler_is_named_at_the_first_look(cli, command):
    with local_swarm(3) as swarms:
        for swarm, speed in zip(swarms, (100, 9, 100), strict=True):
            publish(swarm, samples_per_second=speed)
        await_records(swarms[0], 3)
        result = cli(command, "--peers", swarms[0].address)
    assert result.exit_code == 0
    assert "straggler    peer-1 is slow: 9.0 samples/s in 'run', against 100.0" in result.output
    assert "-> Give it smaller batches" in result.output


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_a_peer_that_an_optimizer_turned_away_is_named_after_it_has_gone(cli, command):
    yard = kit.Yard()
    try:
        first = yard.peer(target_batch_size=8)
        with yard.swarm(name="odd") as odd, pytest.raises(zswarm.SchemaMismatchError):
            yard.peer(kit.network(width=9), swarm=odd, target_batch_size=8)
        output = cli(command, "--peers", first.swarm.address).output
    finally:
        yard.close()
    assert "odd was turned away from 'run'" in output
    assert "parameter '0.weight' is (9, 6) float32 here, (8, 6) float32 there" in output
    assert "-> Give all peers the same model" in output


def test_an_averager_with_another_model_is_named_after_it_has_gone(cli):
    with local_swarm(3) as (*usual, odd):
        for swarm in usual:
            zswarm.Averager(swarm, {"head": torch.ones(4)}, prefix="net")
        with odd, pytest.raises(zswarm.SchemaMismatchError):
            zswarm.Averager(odd, {"head": torch.ones(9)}, prefix="net").step()
        output = cli("status", "--peers", usual[0].address).output
    assert "peer-2 was turned away from 'net'" in output
    assert "tensor 'head' is (9,) here, (4,) there" in output
