"""Peers on network namespaces: several interfaces, firewalls, NAT, slow links and cuts."""

import logging

import pytest
import torch

from tests.averaging import LARGE, PATIENCE, assert_averaged, outcomes, step_all
from tests.waiting import until
from zswarm import Mode, NoGroupError, RoundError

pytestmark = pytest.mark.netns


def sizes(swarms):
    return [len(swarm.peers()) for swarm in swarms]


def average_afresh(members):
    for member in members:
        member.reset()
    results = step_all(members)
    assert_averaged(members, results)
    return results


def test_machines_with_several_interfaces_announce_the_one_that_others_reach(lab, start, team):
    hosts = [lab.host(lab.network()) for _ in range(2)]
    public = [host.attach(lab.internet) for host in hosts]
    first = start(hosts[0])
    assert first.address.removeprefix("tcp://").partition(":")[0] in hosts[0].addresses
    second = start(hosts[1], f"{public[0]}:7000")
    assert second.address.startswith(f"tcp://{public[1]}:")
    until(lambda: first.address == f"tcp://{public[0]}:7000")
    third = start(lab.host(), second.address)
    average_afresh(team([first, second, third], size=LARGE))


@pytest.mark.parametrize("obstacle", ["firewall", "nat", "wrong announce"])
def test_a_peer_that_nobody_can_reach_is_told_and_goes_on_as_a_client(
    lab, start, team, caplog, obstacle
):
    first = start(lab.host(), peer_timeout=2)
    second = start(lab.host(), first.address, peer_timeout=2)
    host, options = lab.host(lab.nat() if obstacle == "nat" else None), {}
    if obstacle == "firewall":
        host.refuse_incoming()
    elif obstacle == "wrong announce":
        options = {"listen": "0.0.0.0:7000", "announce": f"{host.address}:7001"}
    with caplog.at_level(logging.WARNING, "zswarm"):
        hidden = start(host, first.address, peer_timeout=2, **options)
    assert "cannot reach this one" in caplog.text
    members = team([first, second, hidden], size=LARGE)
    assert (hidden.address, members[2].averager.mode) == (None, Mode.CLIENT)
    assert [result.attempts for result in average_afresh(members)] == [1, 1, 1]


def test_a_forwarded_port_makes_a_peer_behind_nat_a_node(lab, start, team):
    first, home = start(lab.host()), lab.nat()
    host = lab.host(home)
    public = home.forward(9000, host, 7000)
    forwarded = start(host, first.address, listen="0.0.0.0:7000", announce=public)
    assert forwarded.address == f"tcp://{public}"
    client = start(lab.host(), public, client_mode=True)
    average_afresh(team([forwarded, client], size=LARGE))


def test_peers_that_are_all_behind_random_nats_work_through_one_helper(lab, start, team):
    meeting_point = start(lab.host(), role="node", peer_timeout=2)
    helper = team.add(meeting_point, tensors=None, auxiliary=True, helper=True)

    def trainer():
        host = lab.host(lab.nat("random"))
        return team.add(start(host, meeting_point.address, peer_timeout=2), size=LARGE)

    def average(members):
        *results, _ = step_all([*members, helper])
        assert all(member.averager.mode is Mode.CLIENT for member in members)
        return results

    early = [trainer(), trainer()]
    assert_averaged(early, average(early))
    for member in early:
        member.averager.metadata = {"step": 1}
    late = trainer()
    loaded = late.averager.load_state_from_peers(timeout=PATIENCE)
    assert loaded.metadata == {"step": 1}
    assert torch.equal(late.tensor, early[0].tensor)
    assert meeting_point.stats()["relayed_bytes"] >= 0.9 * 4 * LARGE
    for member in (*early, late):
        member.reset()
    assert_averaged([*early, late], average([*early, late]))


def test_rounds_succeed_on_a_slow_link_with_a_long_round_trip(lab, start, team):
    first = start(lab.host(rate=50, delay=0.0375))
    others = [start(lab.host(rate=50, delay=0.0375), first.address) for _ in range(2)]
    members = team([first, *others], size=2_000_000, matchmaking_time=5.0)
    for _ in range(2):
        assert [result.attempts for result in average_afresh(members)] == [1, 1, 1]
    assert [member.swarm.stats()["peers_lost"] for member in members] == [0, 0, 0]


def test_neighbours_share_memory_within_a_group_that_spans_machines(lab, start, team):
    here, there = lab.host(rate=100), lab.host(rate=100)
    first = start(here, shared_memory=True)
    others = [start(host, first.address, shared_memory=True) for host in (here, there, there)]
    members = team([first, *others], size=1_000_000)
    for _ in range(2):
        assert [result.attempts for result in average_afresh(members)] == [1] * 4
    for member in members:
        counts = member.swarm.stats()
        assert 0.1 < counts["shared_bytes_sent"] / counts["bytes_sent"] < 0.4  # one partner of 3


def test_a_round_may_last_longer_than_peer_timeout_while_data_moves(lab, start, team):
    first = start(lab.host(rate=10), peer_timeout=1.5)
    second = start(lab.host(rate=10), first.address, peer_timeout=1.5)
    for result in average_afresh(team([first, second], size=1_200_000)):
        assert (result.attempts, result.seconds > 3) == (1, True)


def test_each_side_of_a_partition_finishes_a_round_and_then_they_heal(lab, start, team):
    hosts = [lab.host() for _ in range(4)]
    first = start(hosts[0], peer_timeout=1.5)
    swarms = [first, *(start(host, first.address, peer_timeout=1.5) for host in hosts[1:])]
    members = team(swarms, size=LARGE)
    average_afresh(members)
    for member in members:
        member.reset()
    for here in hosts[:2]:
        for there in hosts[2:]:
            lab.cut(here, there)
    results = step_all(members)
    for side in (slice(2), slice(2, 4)):
        assert_averaged(members[side], results[side])
        assert len(results[side][0].peers) == 2
    swarms[0].store("left", 1)
    swarms[3].store("right", 2)
    lab.heal()
    until(lambda: sizes(swarms) == [3] * 4)
    until(lambda: all((swarm.get("left"), swarm.get("right")) == (1, 2) for swarm in swarms))
    average_afresh(members)


def test_a_member_that_is_cut_off_in_a_round_keeps_its_tensors_and_comes_back(lab, start, team):
    hosts = [lab.host(rate=20) for _ in range(3)]
    first = start(hosts[0], peer_timeout=1.5)
    swarms = [first, *(start(host, first.address, peer_timeout=1.5) for host in hosts[1:])]
    lost, *others = members = team(swarms, size=2 * LARGE)
    futures = [member.start() for member in others]
    future = lost.start(timeout=3)
    lost.wait_for_round()
    lab.isolate(hosts[0])
    results = outcomes(futures)
    assert_averaged(others, results)
    assert (len(results[0].peers), results[0].attempts) == (2, 2)
    assert isinstance(future.exception(PATIENCE), NoGroupError | RoundError)
    assert lost.untouched
    lab.heal()
    until(lambda: sizes(swarms) == [2] * 3)
    average_afresh(members)


def test_a_peer_whose_port_closes_to_some_still_averages_with_them(lab, start, team):
    hosts = [lab.host() for _ in range(3)]
    first = start(hosts[0], peer_timeout=2)
    second = start(hosts[1], first.address, peer_timeout=2)
    hosts[1].nft("firewall", "filter", "input", f"ip saddr {hosts[2].address} ct state new drop")
    third = start(hosts[2], first.address, peer_timeout=2)
    third.wait_for_peers(2)
    average_afresh(team([first, second, third], size=LARGE, min_group_size=3))


@pytest.mark.parametrize("pair", [(0, 2), (2, 1)], ids=["with the leader", "between followers"])
def test_rounds_go_on_while_packets_between_two_peers_pass_only_one_way(lab, start, team, pair):
    hosts = [lab.host() for _ in range(3)]
    first = start(hosts[0], peer_timeout=1.5)
    swarms = [first, *(start(host, first.address, peer_timeout=1.5) for host in hosts[1:])]
    ranked = sorted(zip(swarms, hosts, strict=True), key=lambda entry: entry[0].peer_id)
    # Equal bandwidths give each member a share, so that the round needs the link that is cut.
    # Measured ones are noise here, and can make the leader the only reducer.
    members = team([swarm for swarm, _ in ranked], size=LARGE, matchmaking_time=1, bandwidth=1000)
    average_afresh(members)
    for member in members:
        member.reset()
    lab.cut(*(ranked[index][1] for index in pair), one_way=True)
    futures = {member: member.start() for member in members}
    until(lambda: sum(future.done() for future in futures.values()) >= 2)
    (left_out,) = [member for member in members if futures[member].cancel()]
    assert members.index(left_out) in pair
    assert left_out.untouched
    del futures[left_out]
    assert_averaged(list(futures), outcomes(futures.values()))


def test_two_peers_that_cannot_reach_each_other_know_it_and_share_a_round_once_they_can(
    lab, start, team
):
    def unreachable(swarm):
        return swarm.engine.query(lambda peer: set(peer.view.unreachable))

    hosts = [lab.host() for _ in range(3)]
    third = start(hosts[0], peer_timeout=1.5)
    one, other = (start(host, third.address, peer_timeout=1.5) for host in hosts[1:])
    members = team([third, one, other], size=LARGE)
    average_afresh(members)
    seen = []
    one.watch("any key", lambda: seen.append(unreachable(one)))
    lab.cut(hosts[1], hosts[2])
    until(lambda: {other.peer_id} in seen and unreachable(other) == {one.peer_id})
    links = one.engine.transport._pool.links  # not their number: dials that cross make two
    until(lambda: one.engine.query(lambda _: set(links)) == {third.peer_id})
    assert sizes([third, one, other]) == [2] * 3
    lab.heal()
    until(lambda: not seen[-1] and not unreachable(other))
    results = average_afresh(members)
    assert len(results[0].peers) == 3
