"""Every bad argument of the public objects is a ConfigError that names it."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.averaging import assert_averaged, step_all
from zswarm import Averager, ConfigError, GroupRules, Swarm

NOT_POSITIVE = [0, -1, math.nan, "5", True]
NOT_A_TIMEOUT = [-1, math.nan, "5", True]
NOT_A_FLAG = ["false", 1, None]
NOT_A_NAME = ["", 5, b"x", "x" * 201, "\udc80"]
NOT_A_VALUE = [object(), {1, 2}, np.array([None])]


def cases(**bad):
    pairs = [(name, value) for name, values in bad.items() for value in values]
    ids = [f"{name}={value!a:.20}".partition(" object")[0] for name, value in pairs]
    return pytest.mark.parametrize(("name", "value"), pairs, ids=ids)


@cases(
    initial_peers=["localhost", "127.0.0.1:0", "127.0.0.1:70000", "udp://127.0.0.1:1", 5, [None]],
    listen=["127.0.0.1:port", "127.0.0.1:-1", 1.5, ["127.0.0.1:1"]],
    announce=["0.0.0.0:7000", 7000.5, "127.0.0.1:99999"],
    client_mode=NOT_A_FLAG,
    insecure=NOT_A_FLAG,
    shared_memory=NOT_A_FLAG,
    name=NOT_A_NAME,
    secret=["", "  ", b"", 5, Path("/no/such/file")],
    peer_timeout=[*NOT_POSITIVE, None, math.inf],
    join_timeout=NOT_POSITIVE,
    role=["boss"],
)
def test_swarm(name, value):
    with pytest.raises(ConfigError, match=name):
        Swarm(**{name: value})


@pytest.mark.parametrize("name", ["listen", "announce"])
def test_a_client_has_no_address(name):
    with pytest.raises(ConfigError, match=f"{name} does not go with client_mode"):
        Swarm(client_mode=True, **{name: "127.0.0.1:7000"})


@cases(
    key=NOT_A_NAME,
    subkey=NOT_A_NAME[1:],
    ttl=[*NOT_POSITIVE, None, math.inf],
    value=[*NOT_A_VALUE, bytes(70_000)],
)
def test_store(swarms, name, value):
    with pytest.raises(ConfigError, match=name):
        swarms[0].store(**{"key": "k", "value": 1, name: value})


@cases(peer_id=[None, 5], topic=NOT_A_NAME, value=NOT_A_VALUE, timeout=NOT_A_TIMEOUT)
def test_request_and_send(swarms, name, value):
    given = {"peer_id": swarms[1].peer_id, "topic": "t", "value": 1, name: value}
    for call in [swarms[0].request] + [swarms[0].send] * (name != "timeout"):
        with pytest.raises(ConfigError, match=name):
            call(**given)


@cases(topic=[*NOT_A_NAME, "zswarm/schema"], handler=["print"])
def test_on(swarms, name, value):
    with pytest.raises(ConfigError, match=name):
        swarms[0].on(**{"topic": "t", "handler": print, name: value})


@cases(n=[-1, 1.5, None, True], timeout=NOT_A_TIMEOUT)
def test_wait_for_peers(swarms, name, value):
    with pytest.raises(ConfigError, match=f"^{name} "):
        swarms[0].wait_for_peers(**{"n": 1, name: value})


@cases(
    swarm=[None, "tcp://127.0.0.1:1"],
    tensors=[None, torch.zeros(2), [np.zeros(2)], torch.nn.ReLU(), {1: torch.zeros(2)}, "ab"],
    prefix=[*NOT_A_NAME, None],
    target_group_size=[0, 1, 2.5, 257],
    min_group_size=[0, None, "2", 257],
    matchmaking_time=[*NOT_A_TIMEOUT, None],
    compression=["zip", None, lambda name, size: "zip"],
    reduction=["sum", None],
    bandwidth=[*NOT_POSITIVE, math.inf],
    auxiliary=NOT_A_FLAG,
    allow_state_sharing=NOT_A_FLAG,
    error_feedback=NOT_A_FLAG,
    helper=[*NOT_A_FLAG, True],
)
def test_averager(swarms, name, value):
    good = {"swarm": swarms[0], "tensors": [torch.zeros(2)], "prefix": "checked"}
    with pytest.raises(ConfigError, match=name):
        Averager(**good | {name: value})
    assert "checked" not in swarms[0].engine.peer.view.offers


def test_an_auxiliary_peer_cannot_be_a_client(swarms, team):
    with pytest.raises(ConfigError, match="auxiliary=True.*client"):
        team.add(swarms[4], auxiliary=True)


def test_a_prefix_has_one_averager_on_a_swarm_and_the_first_goes_on(swarms, team):
    members = team(swarms[:2])
    with pytest.raises(ConfigError, match="prefix .* already"):
        team.add(swarms[0])
    assert_averaged(members, step_all(members))


@cases(
    weight=[-1, math.nan, math.inf, None, "1", torch.ones(2), 10**400],
    gather=[*NOT_A_VALUE, bytes(70_000)],
    timeout=NOT_A_TIMEOUT,
    wait=NOT_A_FLAG,
    rules=[
        {"key": "k"},
        GroupRules(key=5),
        GroupRules(expect="abc"),
        GroupRules(expect=["Not an id"]),
        GroupRules(min_size=0),
        GroupRules(min_contributors=-1),
        GroupRules(matchmaking_time=-1),
        GroupRules(exact=True),
    ],
)
def test_step(swarms, team, name, value):
    member = team.add(swarms[0], min_group_size=1)
    with pytest.raises(ConfigError, match=name):
        member.step(**{name: value})
    member.step()


@pytest.mark.parametrize("weight", [3, np.int64(3), np.float32(3), torch.tensor(3)], ids=repr)
def test_a_weight_may_be_any_kind_of_number(swarms, team, weight):
    member = team.add(swarms[0], min_group_size=1)
    assert member.step(weight=weight, timeout=math.inf).weights == {member.id: 3.0}
