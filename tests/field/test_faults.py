import os
import signal

import psutil
import pytest

from tests.field.cast import agreed_round, average, begin_steps, check_report
from tests.waiting import until
from zswarm import RoundResult

ROLES = {"leader": 0, "follower": 2}
MIB = 2**20


@pytest.mark.parametrize("role", ROLES)
def test_survivors_go_on_at_once_after_a_kill_in_matchmaking(cast, role):
    survivors = cast.gather(4)
    victim = survivors.pop(ROLES[role])
    begin_steps(survivors[:2])
    victim.call("start", ready=3)
    victim.worker.kill()
    begin_steps(survivors[2:])
    assert victim.id not in agreed_round(survivors).peers


@pytest.mark.parametrize("shared_memory", [False, True], ids=["tcp", "shared"])
@pytest.mark.parametrize("phase", ["transfer", "holding", "commit"])
@pytest.mark.parametrize("role", ROLES)
def test_survivors_agree_at_once_after_a_kill_in_a_round(cast, role, phase, shared_memory):
    survivors = cast.gather(4, shared_memory=shared_memory)
    assert average(survivors).peers[0] == survivors[0].id
    victim = survivors.pop(ROLES[role])
    victim.call("strike_in", phase=phase, signal_number=signal.SIGKILL)
    begin_steps([victim, *survivors])
    result = agreed_round(survivors)
    assert not victim.worker.process.is_running()
    assert result.attempts == (1 if victim.id in result.peers else 2)
    if phase != "commit":
        assert victim.id not in result.peers
    assert len(average(survivors).peers) == 3


@pytest.mark.parametrize("phase", ["transfer", "holding", "commit"])
def test_a_client_hears_of_another_clients_death_without_waiting_for_a_timeout(cast, phase):
    nodes = cast.gather(2)
    victim, client = cast.gather(2, client_mode=True)
    average([*nodes, victim, client])
    victim.call("strike_in", phase=phase, signal_number=signal.SIGKILL)
    begin_steps([victim, client, *nodes])
    agreed_round([client, *nodes])
    assert len(average([client, *nodes]).peers) == 3


def test_the_death_of_a_client_and_of_the_leader_in_one_round_leaves_the_rest_agreed(cast):
    leader, *survivors = cast.gather(3)
    victim, client = cast.gather(2, client_mode=True)
    average([leader, *survivors, victim, client])
    victim.call("strike_in", phase="commit", signal_number=signal.SIGKILL)
    leader.call("strike_in", phase="commit", signal_number=signal.SIGKILL)
    begin_steps([leader, victim, client, *survivors])
    agreed_round([client, *survivors])


def test_a_forked_worker_does_not_hide_the_death_of_its_parent(cast, stack):
    victim, *survivors = cast.gather(3)
    average([victim, *survivors])
    stack.callback(os.kill, victim.call("fork_worker"), signal.SIGKILL)
    victim.call("strike_in", phase="transfer", signal_number=signal.SIGKILL)
    begin_steps([victim, *survivors])
    assert victim.id not in agreed_round(survivors).peers


@pytest.mark.parametrize(
    ("role", "phase"), [("follower", "transfer"), ("leader", "holding"), ("leader", "commit")]
)
def test_a_frozen_member_is_dropped_and_rejoins_when_thawed(cast, role, phase):
    everyone = cast.gather(3, peer_timeout=1.5)
    average(everyone)
    victim = everyone[ROLES[role]]
    survivors = [process for process in everyone if process is not victim]
    victim.call("strike_in", phase=phase, signal_number=signal.SIGSTOP)
    begin_steps(survivors)
    begin_steps([victim], timeout=2)
    result = agreed_round(survivors)
    assert victim.worker.process.status() == psutil.STATUS_STOPPED
    until(lambda: all(victim.id not in process.knows() for process in survivors))
    assert victim.id not in average(survivors).peers

    victim.worker.process.resume()
    outcome = check_report(victim, victim.finish())
    if isinstance(outcome, RoundResult):
        assert outcome.round_id == result.round_id
    until(lambda: all(len(process.knows()) == 2 for process in everyone))
    assert len(average(everyone).peers) == 3


@pytest.mark.parametrize("shared_memory", [False, True], ids=["tcp", "shared"])
def test_rounds_that_time_out_or_are_cancelled_leave_nothing_behind(cast, shared_memory):
    quitter, partner = pair = cast.gather(2, shared_memory=shared_memory)
    partner.call("stall_forever")
    assert quitter.call("give_up", rounds=30)
    before = [process.call("usage") for process in pair]
    assert quitter.call("give_up", rounds=200)
    for process, (memory, threads, descriptors) in zip(pair, before, strict=True):
        after = process.call("usage")
        assert after[0] < memory + 12 * MIB  # one lost chunk a round would be 25 MiB
        assert after[1] <= threads + 3
        assert after[2] <= descriptors + 3
