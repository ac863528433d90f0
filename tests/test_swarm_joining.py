import logging
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.averaging import FOREVER, PATIENCE, assert_averaged, reserved_port, step_all
from tests.waiting import until
from zswarm import AuthError, ConfigError, JoinError, Swarm, ZswarmError, ZswarmTimeout
from zswarm.testing import local_swarm

SECRET, OTHER_SECRET = "correct horse battery staple", "incorrect mule battery staple"


def ids(swarm):
    return {info.peer_id for info in swarm.peers()}


def acquainted(swarms):
    everyone = {swarm.peer_id for swarm in swarms}
    return all(ids(swarm) == everyone - {swarm.peer_id} for swarm in swarms)


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_joiner_knows_all_members_when_its_constructor_returns(swarms):
    with Swarm(swarms[2].address, name="newcomer") as swarm:
        seen = {(info.peer_id, info.name, info.address) for info in swarm.peers()}
        assert seen == {(other.peer_id, other.name, other.address) for other in swarms}
        assert [other.client_mode for other in swarms] == [False] * 4 + [True] * 2
        assert len({other.seed for other in (swarm, *swarms)}) == 7
        until(lambda: acquainted([swarm, *swarms]))
    until(lambda: acquainted(swarms))


def test_a_joiner_gets_in_when_its_initial_peer_starts_later():
    with reserved_port() as address, ThreadPoolExecutor(1) as pool:
        host, port = address.split(":")
        with socket.create_server((host, int(port))) as stranger:
            joining = pool.submit(Swarm, address)
            stranger.settimeout(PATIENCE)
            for _ in range(3):
                stranger.accept()[0].close()
        with Swarm(listen=address) as first, joining.result(PATIENCE) as joiner:
            assert ids(joiner) == {first.peer_id}


def test_one_live_initial_peer_is_enough(swarms, silent):
    with reserved_port() as refusing:
        initial = f" {refusing}, TCP://{silent}\n{swarms[0].address} "
        with Swarm(initial, peer_timeout=FOREVER, join_timeout=4) as swarm:  # less than one dial
            assert swarms[0].peer_id in ids(swarm)


def test_with_no_live_initial_peer_each_address_gets_its_reason(silent):
    threads = threading.active_count()
    with reserved_port() as refusing, pytest.raises(JoinError) as caught:
        Swarm([refusing, silent], peer_timeout=0.3, join_timeout=1)
    assert caught.match(f"{refusing}: .*refused")
    assert caught.match(f"{silent}: .*(answer|silent|said)")
    assert threading.active_count() <= threads


def test_eight_peers_that_start_at_one_instant_become_one_swarm(stack, team):
    address, barrier = stack.enter_context(reserved_port()), threading.Barrier(8)

    def start(index):
        barrier.wait()
        swarm = Swarm(address, listen=None if index else address, client_mode=index > 5)
        return stack.enter_context(swarm)

    with ThreadPoolExecutor(8) as pool:
        started = list(pool.map(start, range(8)))
    until(lambda: acquainted(started))
    members = team(started)
    assert_averaged(members, step_all(members))


def test_a_busy_port_is_named(silent):
    with pytest.raises(JoinError, match=silent.rpartition(":")[2]):
        Swarm(listen=silent)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_port_zero_gives_an_address_that_works(host, team):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6")
    with Swarm(listen=f"{host}:0") as first, Swarm(first.address) as second:
        assert first.address.startswith("tcp://")
        assert int(first.address.rpartition(":")[2]) > 0
        members = team([first, second])
        assert_averaged(members, step_all(members))


def test_wall_clocks_that_differ_and_jump_have_no_effect(monkeypatch, team):
    true_time, rng = time.time, random.Random(0)
    monkeypatch.setattr(time, "time", lambda: true_time() + rng.uniform(-1, 1) * 86400)
    monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
    with local_swarm(3, clients=[2]) as trio:
        members = team(trio)
        for turn, swarm in enumerate(trio * 2):
            swarm.store("turn", turn)
            until(lambda turn=turn: all(other.get("turn") == turn for other in trio))
            for member in members:
                member.reset()
            assert_averaged(members, step_all(members))
        assert [swarm.stats()["peers_lost"] for swarm in trio] == [0, 0, 0]


def test_the_swarm_outlives_its_first_peer_and_takes_it_back(stack, team):
    address = stack.enter_context(reserved_port())
    with Swarm(listen=address) as first:
        rest = [stack.enter_context(Swarm(address, client_mode=c)) for c in (False, True, True)]
        until(lambda: acquainted([first, *rest]))
    rest.append(stack.enter_context(Swarm(rest[0].address)))
    until(lambda: acquainted(rest))
    members = team(rest)
    assert_averaged(members, step_all(members))
    again = stack.enter_context(Swarm(listen=address))
    assert again.peer_id != first.peer_id
    until(lambda: acquainted([again, *rest]))


def test_two_swarms_merge_through_one_connection():
    with local_swarm(2) as left, local_swarm(3, clients=[2]) as right:
        left[0].store("side", "left")
        left[1].connect(right[1].address)
        until(lambda: acquainted(left + right) and right[2].get("side") == "left")


def test_waiting_for_peers_names_those_who_came_and_ignores_observers():
    with local_swarm(2) as pair, Swarm(pair[0].address, role="observer"):
        with pytest.raises(ZswarmTimeout, match="2 other peers wanted, 1 live.*peer-1"):
            pair[0].wait_for_peers(2, timeout=0.05)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(pair[0].wait_for_peers, 2)
            with Swarm(pair[1].address, client_mode=True):
                assert len(waiting.result(PATIENCE)) == 2


def test_a_closed_swarm_says_so_and_wakes_those_who_wait(team):
    swarm = Swarm()
    member = team.add(swarm)
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(swarm.wait_for_peers, 1, timeout=None), member.start(timeout=None)]
        for closing in [pool.submit(swarm.close) for _ in range(3)]:
            closing.result(PATIENCE)
        assert all(isinstance(future.exception(PATIENCE), ZswarmError) for future in waiting)
    for call in (
        swarm.peers,
        swarm.stats,
        member.step,
        member.averager.load_state_from_peers,
        lambda: swarm.get("key"),
        lambda: swarm.store("key", 1),
        lambda: swarm.on("topic", print),
        lambda: swarm.send(swarm.peer_id, "topic", 1),
        lambda: team.add(swarm),
    ):
        with pytest.raises(ZswarmError, match="closed"):
            call()


def test_a_dependent_whose_close_raises_does_not_keep_the_swarm_open(team):
    class Faulty:
        def close(self):
            raise ArithmeticError

    swarm = Swarm()
    future = team.add(swarm).start()
    swarm.attach(Faulty())
    with pytest.raises(ArithmeticError):
        swarm.close()
    assert "averager" in str(future.exception(0)) or "was closed" in str(future.exception(0))
    assert not swarm.engine.reactor.running


@pytest.mark.parametrize(
    ("inside", "outside"), [(SECRET, OTHER_SECRET), (SECRET, None), (None, SECRET)]
)
@pytest.mark.parametrize("client_mode", [False, True])
def test_a_wrong_or_one_sided_secret_is_refused_at_once(caplog, inside, outside, client_mode):
    caplog.set_level(logging.DEBUG, "zswarm")
    with Swarm(secret=inside) as member:
        with pytest.raises(AuthError, match="secret") as caught:
            Swarm(member.address, secret=outside, client_mode=client_mode, join_timeout=FOREVER)
        assert member.peers() == []
        told = f"{caught.value} {caplog.text} {member!r} {vars(member)} {member.stats()}"
    assert "battery" not in told


def test_a_secret_may_come_from_a_file(tmp_path, team):
    path = tmp_path / "key"
    path.write_text(f"\ufeff {SECRET} \r\n", encoding="utf-8")
    path.chmod(0o600)
    with Swarm(secret=SECRET) as first, Swarm(first.address, secret=path) as second:
        members = team([first, second])
        assert_averaged(members, step_all(members))


@pytest.mark.parametrize(
    "options",
    [
        {"listen": "0.0.0.0:0"},
        {"listen": "[::]:0"},
        {"announce": "192.0.2.1:7000"},
        {"initial_peers": ["127.0.0.1:1", "192.0.2.1:7000"]},
    ],
)
def test_a_swarm_without_a_secret_stays_on_loopback(options, monkeypatch):
    monkeypatch.setattr("zswarm.swarm.Engine", None)  # whatever happens, nothing opens a socket
    with pytest.raises(ConfigError, match="needs a secret.*insecure=True"):
        Swarm(**options)


def test_by_default_a_peer_listens_on_loopback(swarms):
    assert swarms[0].address.startswith("tcp://127.0.0.1:")
