import contextlib
import http.server
import json
import socket
import threading

import pytest
import torch
import zmq

import zswarm
from bench.netlab import Lab
from tests.cli.kit import ZSWARM, answer_reports, mute
from tests.waiting import until
from zswarm.cli.doctor.checks import check_loss
from zswarm.diagnostics import LinkSpeed, TcpReport
from zswarm.net.secret import generate_key
from zswarm.testing import local_swarm
from zswarm.wire.greeting import MAGIC

KEY, OTHER_KEY = generate_key(), generate_key()


def by_name(output):
    return {check["name"]: check for check in json.loads(output)}


@pytest.fixture
def doctor(cli):
    def run(peers, *flags, **env):
        result = cli("doctor", "--json", "--peers", peers, *flags, **env)
        return result.exit_code, by_name(result.stdout)

    return run


def test_a_healthy_swarm_passes_every_check(doctor):
    with local_swarm(2, secret=KEY) as swarms:
        code, checks = doctor(swarms[0].address, ZSWARM_SECRET=KEY)
        until(lambda: len(swarms[0].peers()) == 1)
    assert code == 0
    assert list(checks) == [
        *("name", "port", "secret", "version", "round trip", "bandwidth", "dial-back", "peers")
    ]
    assert checks["peers"]["detail"] == "2 of 2 answered"


def test_a_name_that_is_not_found(doctor, monkeypatch):
    monkeypatch.setattr("zswarm.cli.doctor.runner.resolve", lambda host: [])
    code, checks = doctor("lab-a.invalid:1")
    assert (code, list(checks)) == (3, ["name"])
    assert checks["name"]["detail"] == "lab-a.invalid was not found"


def test_one_closed_port_among_the_addresses_fails_and_the_rest_is_still_checked(cli):
    with socket.socket() as closed, zswarm.Swarm() as swarm:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        result = cli("doctor", "--peers", f"127.0.0.1:{port},{swarm.address}")
    assert result.exit_code == 3
    assert f"FAIL  port         connection refused: nothing listens on port {port}" in result.output
    assert "-> Start the peer" in result.output
    assert "1 of 1 answered" in result.output


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (KEY, OTHER_KEY, "wrong secret"),
        ("", KEY, "this peer has none"),
        (KEY, None, "swarm has none"),
    ],
    ids=["wrong", "only there", "only here"],
)
def test_secrets_that_differ(doctor, ours, theirs, cause):
    with zswarm.Swarm(secret=theirs) as swarm:
        code, checks = doctor(swarm.address, ZSWARM_SECRET=ours)
    assert code == 4
    assert cause in checks["secret"]["detail"] and checks["secret"]["remedy"]
    assert "zswarm-key" not in str(checks)


@contextlib.contextmanager
def in_background(serve, stop):
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


def test_another_program_and_another_protocol_version_are_told_apart(cli, monkeypatch):
    monkeypatch.setattr("zswarm.cli.doctor.checks.OBSERVER_JOIN_SECONDS", 2.0)
    stopped = threading.Event()
    with (
        http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), http.server.BaseHTTPRequestHandler
        ) as web,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as future,
    ):

        def speak_version_9():
            while not stopped.is_set():
                if future.poll(20):
                    future.send_multipart([future.recv_multipart()[0], MAGIC + b"\0\x09"])

        future.linger = 0
        ports = web.server_address[1], future.bind_to_random_port("tcp://127.0.0.1")
        with (
            in_background(web.serve_forever, web.shutdown),
            in_background(speak_version_9, stopped.set),
        ):
            result = cli("doctor", "--peers", "127.0.0.1:{},127.0.0.1:{}".format(*ports))
    assert result.exit_code == 3
    assert "greeting     something listens there, but it is not a zswarm port" in result.output
    assert "version      it speaks zswarm protocol version 9" in result.output


def test_another_release_is_a_warning(doctor):
    with zswarm.Swarm() as swarm:
        answer_reports(swarm, lambda: {"version": "9.9"})
        code, checks = doctor(swarm.address)
    assert (code, checks["version"]["verdict"]) == (0, "warn")
    assert "runs zswarm 9.9" in checks["version"]["detail"]


def test_another_model_and_a_silent_member_fail(doctor):
    with local_swarm(3) as swarms, mute(swarms[1]):
        for swarm, size in zip(swarms, (4, 4, 9), strict=True):
            zswarm.Averager(swarm, {"conv.weight": torch.ones(size)}, prefix="net")
        code, checks = doctor(swarms[0].address)
    assert code == 1
    assert checks["mismatch"]["detail"] == (
        "peer-2: another model or other settings for 'net' than peer-0, peer-1.\n"
        "Seen from peer-2, tensor 'conv.weight' is (9,) here, (4,) there."
    )
    assert checks["unreachable"]["detail"].startswith("peer-1 at tcp://")


@pytest.mark.netns
@pytest.mark.parametrize(
    ("nat", "kind", "verdict"),
    [("drop", "port-preserving", "ok"), ("random", "port-randomising", "warn")],
)
def test_the_kind_of_nat_and_whether_a_direct_link_works(stack, nat, kind, verdict):
    lab = stack.enter_context(Lab())

    def start(host, *peers, **options):
        with host.entered():
            return stack.enter_context(zswarm.Swarm(peers, secret=KEY, **options))

    node = start(lab.host(), listen=":7000")
    start(lab.host(), node.address)
    start(lab.host(lab.nat()), node.address, client_mode=True, name="trainer")
    command = [*ZSWARM, "doctor", "--json", "--peers", node.address]
    done = lab.host(lab.nat(nat)).run(["env", f"ZSWARM_SECRET={KEY}", *command])
    checks = by_name(done.stdout)
    assert done.returncode == 0
    assert checks["NAT"]["detail"].startswith(kind)
    assert checks["NAT"]["verdict"] == checks["direct link"]["verdict"] == verdict
    assert "trainer" in checks["direct link"]["detail"]


@pytest.mark.netns
def test_dial_back_behind_nat_a_firewall_and_a_missing_secret():
    with Lab() as lab:
        server, walled, home = lab.host(), lab.host(), lab.nat()
        laptop = lab.host(home)
        walled.refuse_incoming()
        home.forward(7001, laptop, 7001)
        forward = ["--listen", ":7001", "--announce", f"{home.router.address}:7001"]

        def doctor(host, *flags, secret=KEY):
            command = [*ZSWARM, "doctor", "--json", "--peers", f"{host.address}:7000", *flags]
            done = laptop.run(["env", f"ZSWARM_SECRET={secret}", *command])
            return done.returncode, by_name(done.stdout)

        with server.entered():
            swarm = zswarm.Swarm(listen=":7000", secret=KEY)
        with swarm:
            code, checks = doctor(server)
            assert (code, checks["dial-back"]["verdict"]) == (0, "warn")
            assert "would be a client" in checks["dial-back"]["detail"]
            code, checks = doctor(server, *forward)
            assert code == 0
            assert checks["dial-back"]["detail"].endswith(f"{home.router.address}:7001")
            code, checks = doctor(server, secret="")
            assert code == 4 and "--secret-file" in checks["secret"]["remedy"]
        code, checks = doctor(walled)
        assert code == 3 and "firewall" in checks["port"]["detail"]


@pytest.mark.parametrize(
    ("rate", "tcp", "verdict", "advises_bbr"),
    [
        (9.0, TcpReport(10_000, 10, False, False, 1), "warn", True),
        (40.0, TcpReport(10_000, 100, False, False, 16), "warn", True),
        (95.0, TcpReport(10_000, 100, False, True, 1), "ok", False),
        (9.0, TcpReport(10_000, 10, True, False, 1), "ok", False),
        (95.0, TcpReport(10_000, 300, False, False, 1), "ok", False),
        (2.0, TcpReport(10_000, 2500, False, True, 1), "warn", False),
    ],
    ids=["lossy", "spread", "bbr", "full link", "overshoot at the start", "too much for bbr"],
)
def test_loss_is_blamed_only_where_it_explains_the_rate(rate, tcp, verdict, advises_bbr):
    link = LinkSpeed(0.05, 95.0, rate, TcpReport(10_000, 0, True, False, 1), tcp)
    [check] = check_loss("there", link, "lab-a")
    assert check.verdict == verdict and "% down" in check.detail and " up" not in check.detail
    assert ("If lab-a runs Linux" in check.remedy) is advises_bbr
