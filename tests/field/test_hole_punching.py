"""Clients behind real NATs, which open direct links to each other or keep the relay."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.averaging import LARGE, PATIENCE, assert_averaged, outcomes, step_all
from tests.waiting import until
from zswarm import NoGroupError, Optimizer

pytestmark = pytest.mark.netns

PAYLOAD = 4 * LARGE


def linked(swarm):
    return {info.peer_id for info in swarm.peers() if info.direct_link}


def await_links(swarms):
    ids = {swarm.peer_id for swarm in swarms}
    until(lambda: all(linked(swarm) == ids - {swarm.peer_id} for swarm in swarms))


def average(members):
    for member in members:
        member.reset()
    results = step_all(members)
    assert_averaged(members, results)
    return results


@pytest.fixture
def node_host(lab):
    return lab.host()


@pytest.fixture
def node(start, node_host):
    return start(node_host, role="node")


@pytest.fixture
def client(start, node):
    return lambda host, **options: start(host, node.address, client_mode=True, **options)


def test_four_clients_average_from_their_first_round_without_the_node(
    lab, node_host, node, client, team
):
    members = team([client(lab.host(lab.nat())) for _ in range(4)], size=8 * LARGE)
    await_links([member.swarm for member in members])
    before = node_host.traffic().sent
    results = average(members)
    assert [result.attempts for result in results] == [1] * 4
    assert node_host.traffic().sent - before < 0.01 * sum(r.bytes_sent for r in results)
    assert all(info.hole_punching and not info.direct_link for info in node.peers())


def test_only_the_client_behind_a_random_nat_is_relayed(lab, node, client, team):
    members = team([client(lab.host(lab.nat(kind))) for kind in ["drop"] * 3], size=LARGE)
    outsider = team.add(client(lab.host(lab.nat("random"))), size=LARGE)
    await_links([member.swarm for member in members])
    average([*members, outsider])
    assert not linked(outsider.swarm)
    # Its chunks and its results, and nobody else's.
    assert 2 * PAYLOAD <= node.stats()["relayed_bytes"] < 2.2 * PAYLOAD


def test_clients_that_get_no_link_at_all_still_average(lab, node, client, team):
    members = team([client(lab.host(lab.nat("random"))) for _ in range(2)], size=LARGE)
    average(members)
    assert node.stats()["relayed_bytes"] >= 2 * PAYLOAD


@pytest.mark.parametrize("place", ["one machine", "one home", "double NAT", "firewall", "reset"])
def test_a_link_comes_about(lab, node, client, team, place):
    home = lab.nat()
    hosts = {
        "one machine": lambda: [lab.host(home)] * 2,
        "one home": lambda: [lab.host(home), lab.host(home)],
        "double NAT": lambda: [lab.host(lab.nat(outside=home)), lab.host(lab.nat())],
        "firewall": lambda: [lab.host(), lab.host(home)],
        "reset": lambda: [lab.host(lab.nat("reset", delay=0.02)) for _ in range(2)],
    }[place]()
    if place == "firewall":
        hosts[0].refuse_incoming()
    members = team([client(host) for host in hosts], size=LARGE)
    await_links([member.swarm for member in members])
    average(members)
    assert node.stats()["relayed_bytes"] < 0.1 * PAYLOAD


def test_a_mapping_that_expires_in_a_round_costs_an_attempt_and_nothing_else(lab, client, team):
    hosts = [lab.host(lab.nat(rate=20)) for _ in range(3)]
    swarms = [client(host, peer_timeout=4) for host in hosts]
    members = team(swarms, size=4 * LARGE, min_group_size=3)
    await_links(swarms)
    before = hosts[0].traffic().received
    futures = [member.start() for member in members]
    until(lambda: hosts[0].traffic().received - before > PAYLOAD / 2)
    hosts[0].expire_mappings()
    results = outcomes(futures)
    assert_averaged(members, results)
    assert min(result.attempts for result in results) > 1
    await_links(swarms)
    average(members)


def test_clients_without_hole_punching_need_another_to_reduce(lab, client, team):
    shy = [client(lab.host(lab.nat()), hole_punching=False) for _ in range(2)]
    alone = team(shy, size=LARGE, matchmaking_time=0.1, prefix="alone")
    until(lambda: any(info.offers for info in shy[0].peers()))
    with pytest.raises(NoGroupError, match="nobody can reduce"):
        alone[0].step()
    members = team([*shy, client(lab.host(lab.nat()))], size=LARGE, min_group_size=3)
    average(members)
    assert not any(linked(member.swarm) for member in members)


def test_a_joiner_downloads_the_state_over_its_direct_link(lab, node, client, team):
    early = team([client(lab.host(lab.nat())) for _ in range(2)], size=LARGE)
    average(early)
    late = team.add(client(lab.host(lab.nat())), size=LARGE)
    await_links([member.swarm for member in (*early, late)])
    before = node.stats()["relayed_bytes"]
    late.averager.load_state_from_peers(timeout=PATIENCE)
    assert torch.equal(late.tensor, early[0].tensor)
    assert node.stats()["relayed_bytes"] - before < 0.1 * PAYLOAD


def test_optimizers_train_behind_nat_with_a_plain_meeting_point(lab, node, client, stack):
    def train(swarm):
        model = torch.nn.Linear(300, 300)
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        options = {"run_id": "nat", "target_batch_size": 6, "max_steps": 12, "min_group_size": 3}
        with Optimizer(swarm, inner, model=model, batch_size_per_step=1, **options) as optimizer:
            await_links(swarms)
            while not optimizer.finished:
                optimizer.zero_grad()
                model(torch.randn(1, 300)).square().mean().backward()
                optimizer.step()
        return model.weight

    swarms = [client(lab.host(lab.nat())) for _ in range(3)]
    weights = list(stack.enter_context(ThreadPoolExecutor(3)).map(train, swarms))
    assert all(torch.equal(one, other) for one, other in itertools.pairwise(weights))
    sent = sum(swarm.stats()["bytes_sent"] for swarm in swarms)
    assert node.stats()["relayed_bytes"] < 0.5 * sent


def test_no_socket_of_an_attempt_or_a_link_is_left_after_close(lab, client, team):
    hosts = [lab.host(lab.nat(kind)) for kind in ("drop", "drop", "random")]
    swarms = [client(host) for host in hosts]
    team(swarms)
    await_links(swarms[:2])
    for swarm in swarms:
        swarm.close()
    for host in hosts:
        owned = host.run(["ss", "--tcp", "--all", "--processes"]).stdout
        assert f"pid={psutil.Process().pid}," not in owned
