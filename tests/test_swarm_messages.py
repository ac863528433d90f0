import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.averaging import PATIENCE, values
from tests.waiting import until
from zswarm import RemoteError, Swarm, ZswarmError, ZswarmTimeout

ROUTES = {
    "node to node": (0, 1),
    "node to client": (2, 4),
    "client to node": (5, 3),
    "client to client": (4, 5),
    "to itself": (1, 1),
}


@pytest.fixture(params=ROUTES)
def route(request, swarms):
    return [swarms[index] for index in ROUTES[request.param]]


@pytest.fixture
def stuck():
    """A handler that returns only when the test is over."""
    entered, release = threading.Event(), threading.Event()

    def handler(sender, value):
        entered.set()
        release.wait()

    handler.entered = entered
    yield handler
    release.set()


def test_a_record_reaches_all_and_the_latest_write_wins(swarms):
    assert swarms[0].get("plan") is None
    for turn, writer in enumerate(swarms):
        writer.store("plan", {"turn": turn})
        assert writer.get("plan") == {"turn": turn}
        until(lambda turn=turn: all(swarm.get("plan") == {"turn": turn} for swarm in swarms))


def test_writes_at_one_instant_end_in_one_value_everywhere(swarms):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda swarm: swarm.store("race", swarm.name), swarms))
    until(lambda: len({swarm.get("race") for swarm in swarms}) == 1)


def test_subkeys_gather_into_a_dict_and_expire_one_by_one(swarms):
    for index, swarm in enumerate(swarms):
        swarm.store("progress", index, subkey=swarm.name)
    lasting = {swarm.name: index for index, swarm in enumerate(swarms)}
    until(lambda: all(swarm.get("progress") == lasting for swarm in swarms))
    swarms[4].store("progress", "brief", ttl=1, subkey="extra")
    until(lambda: swarms[5].get("progress") == lasting | {"extra": "brief"})
    until(lambda: all(swarm.get("progress") == lasting for swarm in swarms))


def test_a_late_joiner_sees_the_records_of_a_peer_that_has_left(swarms):
    with Swarm(swarms[0].address) as writer:
        writer.store("legacy", torch.arange(4))
    until(lambda: swarms[1].get("legacy") is not None)
    with Swarm(swarms[1].address, client_mode=True) as late:
        assert torch.equal(late.get("legacy"), torch.arange(4))


def test_a_watcher_hears_of_records_and_may_not_block_the_io_thread(swarms, team):
    swarm, heard = swarms[0], queue.SimpleQueue()
    member = team.add(swarm)

    def callback():
        if swarm.get("watched") is not None:
            for call in (member.step, swarm.close, lambda: swarm.wait_for_peers(99)):
                try:
                    call()
                except ZswarmError as error:
                    heard.put(str(error))

    unwatch = swarm.watch("watched", callback)
    swarms[4].store("watched", 1)
    for _ in range(3):
        assert "would block the I/O thread" in heard.get(timeout=PATIENCE)
    unwatch()


def test_a_request_gets_its_handlers_reply(route):
    sender, receiver = route
    receiver.on("echo", lambda who, value: (who, threading.current_thread().name, value))
    value = {"tensor": values(1).bfloat16(), "array": np.eye(3), 7: [None, b"x", 1.5]}
    who, thread, back = sender.request(receiver.peer_id, "echo", value)
    assert (who, back[7]) == (sender.peer_id, value[7])
    assert thread != "zswarm-io"
    assert torch.equal(back["tensor"], value["tensor"])
    assert np.array_equal(back["array"], value["array"])


def test_a_value_larger_than_any_frame_or_window_goes_both_ways(route):
    sender, receiver = route
    receiver.on("negate", lambda _, tensor: tensor.neg_())
    big = torch.arange(5_000_000, dtype=torch.int32)
    assert torch.equal(sender.request(receiver.peer_id, "negate", big), -big)


def test_sends_of_any_size_arrive_in_order(route):
    sender, receiver = route
    got = []
    receiver.on("stream", lambda _, value: got.append((value[0], len(value[1]))))
    sent = [(index, 2_000_000 if index % 150 == 7 else index) for index in range(400)]
    for index, size in sent:
        sender.send(receiver.peer_id, "stream", [index, bytes(size)])
    until(lambda: len(got) == len(sent))
    assert got == sent


def test_requests_run_side_by_side_and_a_handler_may_ask_back(swarms):
    asker, server = swarms[4], swarms[0]
    barrier = threading.Barrier(4, timeout=PATIENCE)
    asker.on("double", lambda _, n: 2 * n)
    server.on("meet", lambda who, n: (barrier.wait(), server.request(who, "double", n))[1])
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: asker.request(server.peer_id, "meet", n), range(4))
        assert list(replies) == [0, 2, 4, 6]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (KeyError("no such layer"), "KeyError: 'no such layer'"),
        (SystemExit(3), "SystemExit"),
        (ValueError("\x1b[2J\udc80" * 5000), r"ValueError: [^\x1b]*$"),
        (Unprintable(), "Unprintable"),
        (object(), "ConfigError.*object"),
    ],
    ids=["error", "exit", "escapes", "unprintable", "bad reply"],
)
def test_a_handlers_failure_reaches_the_caller_and_the_peer_lives_on(swarms, outcome, words):
    def handler(_, value):
        if value and isinstance(outcome, BaseException):
            raise outcome
        return outcome if value else "fine"

    swarms[1].on("moody", handler)
    with pytest.raises(RemoteError, match=f"peer-1 for 'moody'.*{words}"):
        swarms[4].request(swarms[1].peer_id, "moody", True)
    assert swarms[4].request(swarms[1].peer_id, "moody", False) == "fine"


def test_a_topic_without_a_handler_is_an_error_or_a_counted_loss(swarms, caplog):
    sender, receiver = swarms[2:4]
    receiver.on("gone", print)
    receiver.on("gone", None)
    with pytest.raises(RemoteError, match="no handler"):
        sender.request(receiver.peer_id, "gone", 1)
    sender.send(receiver.peer_id, "gone", 1)
    until(lambda: "a value sent to peer-3 for 'gone' failed" in caplog.text)
    assert sender.stats()["undelivered"] == 1


def test_a_request_times_out_and_the_next_one_works(route, stuck):
    sender, receiver = route
    receiver.on("stuck", stuck)
    receiver.on("quick", lambda _, value: value)
    with pytest.raises(ZswarmTimeout, match=f"{receiver.name} for 'stuck' within 0.05 s"):
        sender.request(receiver.peer_id, "stuck", None, timeout=0.05)
    assert sender.request(receiver.peer_id, "quick", 5) == 5


@pytest.mark.parametrize("client_mode", [False, True])
def test_a_request_fails_when_its_peer_leaves(swarms, stuck, client_mode):
    with Swarm(swarms[0].address, client_mode=client_mode) as leaver, ThreadPoolExecutor(1) as pool:
        leaver.on("stuck", stuck)
        asking = pool.submit(swarms[5].request, leaver.peer_id, "stuck", None, timeout=PATIENCE)
        assert stuck.entered.wait(PATIENCE)
        leaver.close()
        with pytest.raises(RemoteError):
            asking.result()
    until(lambda: leaver.peer_id not in [info.peer_id for info in swarms[5].peers()])
    with pytest.raises(RemoteError, match="not a live peer"):
        swarms[5].send(leaver.peer_id, "stuck", None)


def test_what_was_sent_just_before_close_arrives(swarms):
    got = []
    swarms[0].on("farewell", lambda _, value: got.append(value))
    with Swarm(swarms[1].address, client_mode=True) as leaver:
        for index in range(20):
            leaver.send(swarms[0].peer_id, "farewell", index)
    until(lambda: got == list(range(20)))


def test_a_handler_may_close_its_own_swarm(swarms):
    with Swarm(swarms[0].address) as swarm:
        closed = threading.Event()
        swarm.on("quit", lambda *_: (swarm.close(), closed.set()))
        swarms[0].send(swarm.peer_id, "quit", None)
        assert closed.wait(PATIENCE)
