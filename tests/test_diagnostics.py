import pytest

import zswarm
from tests.waiting import until
from zswarm import ConfigError, Swarm, ZswarmError, diagnostics
from zswarm.keys import read_key_file, write_key_file


def test_a_peer_describes_itself_as_others_see_it(swarms):
    own = diagnostics.own_info(swarms[0])
    (seen,) = [info for info in swarms[1].peers() if info.peer_id == own.peer_id]
    assert (own.name, own.address, own.role) == (seen.name, seen.address, seen.role)
    assert diagnostics.why_unreachable(swarms[0]) == ""


def test_reports_come_from_this_peer_and_from_others(swarms):
    for swarm in swarms[:2]:
        assert diagnostics.fetch_report(swarms[0], swarm.peer_id)["version"] == zswarm.__version__


def test_an_initial_address_leads_to_its_peer_and_a_goodbye_is_no_loss():
    with Swarm() as first:
        with Swarm(first.address) as second:
            address = first.address.removeprefix("tcp://")
            assert diagnostics.initial_peer_id(second, address) == first.peer_id
            assert diagnostics.initial_peer_id(first, second.address) is None
        until(lambda: not first.peers())
        assert not diagnostics.was_lost(first, second.peer_id)


def test_a_link_is_measured_both_ways(swarms):
    speed = diagnostics.measure_link(swarms[0], swarms[1].peer_id, seconds=0.05, timeout=30)
    assert min(speed.round_trip, speed.upload, speed.download) > 0
    with pytest.raises(ConfigError, match="seconds"):
        diagnostics.measure_link(swarms[0], swarms[1].peer_id, seconds=0)


def test_a_swarm_says_whether_it_runs(tmp_path):
    write_key_file(tmp_path / "key")
    with Swarm(secret=read_key_file(tmp_path / "key")) as swarm:
        assert swarm.running
        swarm.check_running()
    assert not swarm.running
    with pytest.raises(ZswarmError, match="closed"):
        swarm.check_running()
