"""Port mapping against a real miniupnpd. Every search for a router stays inside the lab."""

import json
import shutil
import subprocess
import sys
import time

import pytest

from tests.averaging import LARGE, assert_averaged, step_all
from tests.cli.kit import ZSWARM
from tests.field.upnp_router import UpnpRouter
from tests.waiting import PATIENCE, until
from zswarm import ConfigError, JoinError, Mode, Swarm
from zswarm.net import port_mapping

pytestmark = [
    pytest.mark.netns,
    pytest.mark.skipif(not shutil.which("miniupnpd"), reason="needs miniupnpd"),
]

PORT = 7001
DENY = "deny 0-65535 0.0.0.0/0 0-65535"
WITH_SECRET = ["env", "ZSWARM_SECRET=" + "k" * 64]  # that of the fixture `start`


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(port_mapping, "LEASE_SECONDS", 4)
    monkeypatch.setattr(port_mapping, "_SEARCH_MILLISECONDS", 1000)


@pytest.fixture
def internet(lab):
    return lab.network(public=True)


@pytest.fixture
def router(lab, internet, tmp_path):
    """Its daemon has not started."""
    return UpnpRouter(lab.nat(outside=internet), tmp_path)


@pytest.fixture
def laptop(lab, router):
    return lab.host(router.network)


@pytest.fixture
def public(lab, internet, start):
    return start(lab.host(internet), peer_timeout=2)


@pytest.fixture
def join(start, laptop, public):
    return lambda host=laptop: start(
        host, public.address, listen=f":{PORT}", port_mapping=True, peer_timeout=2
    )


def outer(router):
    return f"tcp://{router.host.address}:{PORT}"


def test_a_mapped_peer_reduces_and_close_removes_the_mapping(
    lab, internet, router, laptop, join, start, team, caplog
):
    router.start()
    mapped = join()
    assert (mapped.address, caplog.text) == (outer(router), "")
    assert router.forwards() == {PORT: f"{laptop.address}:{PORT}"}
    stranger = start(lab.host(internet), mapped.address, client_mode=True)
    members = team([mapped, stranger], size=LARGE)
    assert_averaged(members, step_all(members))
    assert members[0].averager.mode is Mode.NODE
    mapped.close()
    assert router.forwards() == {}


def test_the_lease_is_renewed_and_comes_back_after_the_router_restarts(router, join):
    router.start()
    join()
    end = time.monotonic() + port_mapping.LEASE_SECONDS + 2
    seen = []
    until(lambda: seen.append(router.forwards()) or time.monotonic() > end, every=0.1)
    assert all(PORT in forwards for forwards in seen)
    router.stop()
    assert router.forwards() == {}
    router.start()
    until(lambda: PORT in router.forwards(), every=0.1)


def test_the_mapping_of_a_killed_peer_ends_by_itself(router, laptop):
    router.start()
    script = (
        "import zswarm, zswarm.net.port_mapping as p; p.LEASE_SECONDS = 4\n"
        "print(zswarm.Swarm(insecure=True, port_mapping=True).address, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with laptop.popen([sys.executable, "-c", script], **pipes) as peer:
        address = peer.stdout.readline()
        (port,) = router.forwards()
        peer.kill()
    assert address == f"tcp://{router.host.address}:{port}\n"
    until(lambda: not router.forwards(), every=0.1)


def test_the_peer_is_a_client_while_no_router_answers(router, public, join, caplog):
    peer = join()
    assert peer.client_mode and "no port mapping: no router answered" in caplog.text
    router.start()
    until(lambda: [other.address for other in public.peers()] == [outer(router)])
    assert caplog.text.count("no router answered") == 1
    router.stop()
    until(lambda: peer.client_mode)
    assert caplog.text.count("no router answered") == 2


def test_a_refusal_is_a_warning(router, join, caplog):
    router.start(DENY)
    assert join().client_mode and router.forwards() == {}
    assert f"the router refused port {PORT}" in caplog.text


def test_the_port_of_another_machine_is_not_taken(lab, router, laptop, join, caplog):
    router.start()
    join()
    second = join(lab.host(router.network))
    assert second.client_mode and f"is taken, for {laptop.address}:{PORT}" in caplog.text
    second.close()
    assert router.forwards() == {PORT: f"{laptop.address}:{PORT}"}


def test_a_forward_that_was_there_before_is_used_and_left(router, laptop, join):
    router.start().forward_for_good(laptop, PORT)
    with join() as peer:
        assert peer.address == outer(router)
    assert PORT in router.forwards()


def test_a_new_outer_address_is_announced(internet, router, public, join):
    router.start()
    peer, before = join(), outer(router)
    router.host.move(internet)
    assert outer(router) != before
    until(lambda: [other.address for other in public.peers()] == [outer(router)])
    assert peer.address == outer(router)


def test_a_router_behind_another_is_named(lab, internet, join, tmp_path, caplog):
    inner = UpnpRouter(lab.nat(outside=lab.nat(outside=internet)), tmp_path).start()
    assert join(lab.host(inner.network)).client_mode
    assert "itself behind NAT" in caplog.text


def test_a_join_that_fails_leaves_no_mapping(router, laptop, start):
    router.start()
    with pytest.raises(JoinError):
        start(laptop, f"{router.host.address}:1", port_mapping=True, join_timeout=0.1)
    assert router.forwards() == {}


def test_a_script_that_never_closes_its_swarm_leaves_no_mapping(router, laptop):
    router.start()
    script = "import zswarm; print(zswarm.Swarm(insecure=True, port_mapping=True).address)"
    assert router.host.address in laptop.run([sys.executable, "-c", script], check=True).stdout
    assert router.forwards() == {}


def test_a_node_at_home_is_a_meeting_point_until_it_is_stopped(
    lab, internet, router, laptop, start
):
    router.start()
    command = [*WITH_SECRET, *ZSWARM, "node", "--listen", f":{PORT}", "--port-mapping"]
    with laptop.popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout.readline() == f"{outer(router)}\n"
            (seen,) = start(lab.host(internet), outer(router)).peers()
            assert seen.address == outer(router)
        finally:
            node.terminate()
        node.wait(PATIENCE)
    assert router.forwards() == {}


@pytest.mark.parametrize("allowed", [True, False])
def test_the_doctor_tries_the_mapping(router, laptop, public, allowed):
    router.start() if allowed else router.start(DENY)
    flags = ["--json", "--port-mapping", "--peers", public.address]
    checks = json.loads(laptop.run([*WITH_SECRET, *ZSWARM, "doctor", *flags]).stdout)
    (check,) = [check for check in checks if "dial-back" in check.values()]
    verdict, detail = ("ok", router.host.address) if allowed else ("FAIL", "the router refused")
    assert check["verdict"] == verdict and detail in check["detail"]
    assert router.forwards() == {}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"insecure": False}, "port_mapping opens a port"),
        ({"announce": "10.0.0.1:7000"}, "announce does not go with port_mapping"),
        ({"client_mode": True}, "port_mapping does not go with client_mode"),
        ({"listen": "127.0.0.1:7000"}, "needs an IPv4 address"),
        ({"port_mapping": "yes"}, "port_mapping"),
        ({}, r"pip install 'zswarm\[upnp\]'"),
    ],
)
def test_mistakes_are_named(lab, monkeypatch, options, error):
    monkeypatch.setitem(sys.modules, "miniupnpc", None)
    with lab.island().entered(), pytest.raises(ConfigError, match=error):
        Swarm(**{"port_mapping": True, "insecure": True, **options})
