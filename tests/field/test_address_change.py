"""Peers whose machines change their IP address, on network namespaces."""

import logging
import time

import pytest

from tests.averaging import FOREVER, LARGE, assert_averaged, outcomes, step_all
from tests.waiting import until
from zswarm import Mode

pytestmark = pytest.mark.netns

TIMEOUT = 4.0  # peer_timeout


def host_of(address):
    return address and address.removeprefix("tcp://").rpartition(":")[0]


def all_know_each_other(swarms):
    current = {swarm.peer_id: swarm.address for swarm in swarms}
    return all(
        {peer.peer_id: peer.address for peer in swarm.peers()} | {swarm.peer_id: swarm.address}
        == current
        for swarm in swarms
    )


def average_together(members):
    for member in members:
        member.reset()
    results = step_all(members)
    assert_averaged(members, results)
    assert len(results[0].contributors) == len(members)


@pytest.fixture
def swarm_on(start, team):
    """One peer on each host, with `options[index]`. They have averaged, so all links are up."""

    def swarm_on(hosts, options=(), peer_timeout=TIMEOUT):
        options = dict(options)
        first = start(hosts[0], peer_timeout=peer_timeout, **options.get(0, {}))
        others = [
            start(host, first.address, peer_timeout=peer_timeout, **options.get(index, {}))
            for index, host in enumerate(hosts[1:], 1)
        ]
        members = team([first, *others], size=LARGE, min_group_size=len(hosts))
        average_together(members)
        return [member.swarm for member in members], members

    return swarm_on


def test_two_peers_that_move_one_after_the_other_are_back_within_twice_peer_timeout(
    lab, start, swarm_on
):
    hosts = [lab.host() for _ in range(3)]
    swarms, members = swarm_on(hosts)
    for host, swarm in zip(hosts[:2], swarms, strict=False):
        address, moved_at = host.move(lab.internet), time.monotonic()
        average_together(members)
        assert time.monotonic() - moved_at < 2 * TIMEOUT
        assert host_of(swarm.address) == address
    until(lambda: all_know_each_other(swarms))
    newcomer = start(lab.host(), swarms[1].address, peer_timeout=TIMEOUT)
    assert newcomer.wait_for_peers(3)


def test_two_peers_that_move_at_once_find_each_other_through_a_third(lab, swarm_on):
    hosts = [lab.host() for _ in range(3)]
    swarms, members = swarm_on(hosts)
    addresses = [host.move(lab.internet) for host in hosts[:2]]
    average_together(members)
    assert [host_of(swarm.address) for swarm in swarms[:2]] == addresses


def test_peers_of_one_machine_follow_each_other_to_its_new_address(lab, swarm_on):
    host = lab.host()
    swarms, members = swarm_on([host, host])
    address = host.move(lab.internet)
    average_together(members)
    until(lambda: [host_of(swarm.address) for swarm in swarms] == [address] * 2)


def test_a_round_under_way_is_repeated_from_the_new_address(lab, swarm_on):
    hosts = [lab.host(rate=20) for _ in range(3)]
    _, members = swarm_on(hosts)
    for member in members:
        member.reset()
    futures = [member.start() for member in members]
    members[1].wait_for_round()
    hosts[1].move(lab.internet)
    assert_averaged(members, outcomes(futures))


def test_a_peer_goes_over_to_the_cable_when_its_wifi_goes_down(lab, swarm_on):
    hosts = [lab.host(), lab.host()]
    hosts[1].attach(lab.network())  # as Docker's bridge, which no other peer can reach
    swarms, members = swarm_on(hosts, peer_timeout=FOREVER)
    cable = hosts[1].attach(lab.internet)
    hosts[1].ip("link set eth0 down")
    average_together(members)
    until(lambda: host_of(swarms[1].address) == cable)


def test_a_move_between_ipv6_addresses_is_followed(lab, start, team):
    hosts = [lab.host(), lab.host()]
    for number, host in enumerate(hosts, 1):
        host.release_address()
        host.ip(f"address add fd00::{number}/64 dev eth0 nodad")
    first = start(hosts[0], listen="[::]:7000")
    members = team([first, start(hosts[1], first.address)], size=LARGE, min_group_size=2)
    average_together(members)
    hosts[0].ip("address del fd00::1/64 dev eth0", "address add fd00::3/64 dev eth0 nodad")
    average_together(members)
    assert first.address == "tcp://[fd00::3]:7000"


def test_a_peer_that_was_given_up_while_it_had_no_address_comes_back(lab, swarm_on):
    hosts = [lab.host() for _ in range(3)]
    swarms, members = swarm_on(hosts, peer_timeout=1.5)
    hosts[1].release_address()
    until(lambda: [len(swarm.peers()) for swarm in swarms] == [1, 0, 1])
    address = hosts[1].move(lab.internet)
    # With no dead links to drop, it may redial and average before it next looks at its addresses.
    average_together(members)
    until(lambda: host_of(swarms[1].address) == address)


@pytest.mark.parametrize("mover", ["client", "relay"])
def test_a_client_and_its_relay_reconnect_when_one_of_them_moves(lab, swarm_on, mover):
    hosts = [lab.host() for _ in range(3)]
    _, members = swarm_on(hosts, {2: {"client_mode": True}})
    hosts[2 if mover == "client" else 0].move(lab.internet)
    average_together(members)


def test_an_announced_address_is_kept(lab, swarm_on):
    home = lab.nat()
    hosts = [lab.host(), lab.host(home)]
    public = home.forward(9000, hosts[1], 7000)
    options = {1: {"listen": "0.0.0.0:7000", "announce": public}}
    swarms, members = swarm_on(hosts, options, peer_timeout=FOREVER)
    hosts[1].move(home)
    home.router.run(["nft", "flush", "chain", "ip", "nat", "prerouting"], check=True)
    home.forward(9000, hosts[1], 7000)
    average_together(members)
    assert swarms[1].address == f"tcp://{public}"


def test_a_peer_is_a_client_while_it_is_behind_nat(lab, swarm_on, caplog):
    hosts = [lab.host() for _ in range(3)]
    swarms, members = swarm_on(hosts)
    with caplog.at_level(logging.WARNING, "zswarm"):
        hosts[1].move(lab.nat())
        until(lambda: "goes on as a client" in caplog.text)
    assert members[1].averager.mode is Mode.CLIENT
    average_together(members)
    address = hosts[1].move(lab.internet)
    until(lambda: host_of(swarms[1].address) == address)
    average_together(members)


def test_a_peer_that_listens_on_the_lost_address_alone_goes_on_as_a_client(lab, swarm_on):
    hosts = [lab.host(), lab.host()]
    swarms, members = swarm_on(hosts, {1: {"listen": f"{hosts[1].address}:7000"}})
    hosts[1].move(lab.internet)
    until(lambda: swarms[1].client_mode)
    average_together(members)
