"""Links that lose packets, between hosts whose TCP uses CUBIC."""

import json
from pathlib import Path

import pytest
import torch

from bench.netlab import Lab
from tests.cli.kit import ZSWARM
from tests.waiting import until
from zswarm import Averager, Swarm
from zswarm.net.secret import generate_key

pytestmark = pytest.mark.netns

SECRET = generate_key()
PORT = 7000


def lossy_hosts(stack, allow_bbr):
    offered = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text()
    if allow_bbr and "bbr" not in offered:
        pytest.skip("this kernel has no BBR")
    lab = stack.enter_context(Lab("cubic", locked=not allow_bbr))
    return [lab.host(rate=100, delay=0.0125, loss=0.02) for _ in range(2)]


def start(stack, host, *initial, **options):
    with host.entered():
        return stack.enter_context(Swarm(initial, secret=SECRET, **options))


@pytest.mark.parametrize("allow_bbr", [True, False])
def test_a_stream_uses_bbr_or_else_more_connections_through_one_open_port(stack, allow_bbr):
    server, home = lossy_hosts(stack, allow_bbr)
    home.refuse_incoming()
    server.nft("firewall", "filter", "input", f"iifname != lo tcp dport != {PORT} drop")
    first = start(stack, server, listen=f"0.0.0.0:{PORT}")
    second = start(stack, home, f"{server.address}:{PORT}", client_mode=True)
    base = torch.arange(400_000.0)
    tensors = [base.clone(), base.clone()]
    pair = [
        stack.enter_context(Averager(swarm, [tensor], prefix="p"))
        for swarm, tensor in zip((first, second), tensors, strict=True)
    ]

    def report(swarm, other):
        return swarm.engine.query(lambda _: swarm.engine.transport.tcp_report(other.peer_id))

    def round_is_right_and_spread():
        tensors[0].copy_(base)
        tensors[1].copy_(base + 2)
        for step in [averager.step(wait=False, timeout=60) for averager in pair]:
            step.result()
        assert all(torch.equal(tensor, base + 1) for tensor in tensors)
        for tcp in (reports := [report(first, second), report(second, first)]):
            assert tcp.resent > 0 and tcp.bbr is allow_bbr
        return all((tcp.connections == 1) is allow_bbr for tcp in reports)

    until(round_is_right_and_spread, 90)


def test_the_doctor_names_loss_as_the_limit_and_how_to_allow_bbr(stack):
    server, home = lossy_hosts(stack, allow_bbr=False)
    start(stack, server, listen=f"0.0.0.0:{PORT}")
    command = [*ZSWARM, "doctor", "--json", "--peers", f"{server.address}:{PORT}"]
    done = home.run(["env", f"ZSWARM_SECRET={SECRET}", *command])
    [check] = [check for check in json.loads(done.stdout) if check["name"] == "packet loss"]
    assert check["verdict"] == "warn" and "limits the bandwidth" in check["detail"]
    assert "tcp_allowed_congestion_control" in check["remedy"]
