import http.client
import json
import socket
import threading
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import zswarm
from tests.cli.kit import await_records, publish
from zswarm.dashboard import serve
from zswarm.testing import local_swarm


def fetch(url, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def url():
    with zswarm.Swarm() as swarm, serve(swarm, hosts=["Watch.example"]) as url:
        yield url


@pytest.mark.parametrize("address", ["", 0, "0", ":0", "localhost:0", "http://127.0.0.1:0/"])
def test_it_listens_on_loopback_and_leaves_nothing_behind(address):
    with zswarm.Swarm() as swarm:
        before = set(threading.enumerate())
        with serve(swarm, address) as url:
            assert urlsplit(url).hostname == "127.0.0.1"
            idle = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
            assert fetch(url)[0] == 200
        with idle:
            assert idle.recv(1) == b""
        for thread in set(threading.enumerate()) - before:
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:80", "127.0.0.1", "[::1]:80", "watch.example:80")),
        *((host, 403) for host in ("other.example", "127.0.0.1.other.example", "localhost.x", ":")),
    ],
)
def test_only_known_host_names_are_answered(url, host, status):
    assert fetch(url, "/status.json", Host=host)[0] == status


@pytest.mark.parametrize("path", ["/", "/status.json", "/metrics", "/static/page.js"])
def test_every_route_is_read_only_and_under_a_strict_policy(url, path):
    status, headers, _ = fetch(url, path)
    assert status == 200
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in headers
    assert fetch(url, path, "POST")[0] == 405


def test_a_closed_swarm_is_a_503():
    with zswarm.Swarm() as swarm, serve(swarm) as url:
        swarm.close()
        assert fetch(url, "/status.json")[0] == 503


def test_metrics_and_json_tell_the_same_and_names_stay_labels():
    name = 'x"} 1\nforged 2'
    with local_swarm(1) as (hub,), zswarm.Swarm(hub.address, name=name) as odd, serve(hub) as url:
        publish(hub), publish(odd, samples_per_second=10, metrics={"loss": 3})
        await_records(hub, 2)
        families = text_string_to_metric_families(fetch(url, "/metrics")[2])
        (run,) = json.loads(fetch(url, "/status.json")[2])["runs"]
    values = {
        (
            sample.name,
            *(value for key, value in sample.labels.items() if key != "peer"),
        ): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["zswarm_run_samples_per_second", "run"] == run["samples_per_second"] == 110
    assert values["zswarm_run_reported", "loss", "run"] == run["metrics"]["loss"] == 2
    assert values["zswarm_peers", "node"] == 2
    assert values["zswarm_peer_slow", r'x"} 1\nforged 2'] == 1
    assert values["zswarm_peer_sent_bytes_total", "peer-0"] > 0
    assert all(key[0].startswith("zswarm_") for key in values)
