import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.averaging import FOREVER, LARGE, SMALL, assert_averaged, outcomes, step_all, values
from tests.waiting import until
from zswarm import GroupRules, Mode, NoGroupError, RoundError, SchemaMismatchError, Swarm
from zswarm.testing import local_swarm


@pytest.fixture(scope="module")
def eight():
    with local_swarm(8, clients=range(4, 8)) as started:
        yield started


@pytest.mark.parametrize(
    "modes",
    list(itertools.product(Mode, repeat=4)),
    ids=lambda modes: "-".join(m.value for m in modes),
)
def test_four_peers_of_any_modes_that_step_at_one_instant_form_one_group(eight, team, modes):
    hopeless = set(modes) == {Mode.CLIENT}
    members = [
        team.add(
            eight[index + 4 * (mode is Mode.CLIENT)],
            size=70_000,
            auxiliary=mode is Mode.AUX,
            target_group_size=4,
            bandwidth=[1000, 20, 300, 5000][index],
            matchmaking_time=0.3 if hopeless else FOREVER,
        )
        for index, mode in enumerate(modes)
    ]
    assert tuple(member.averager.mode for member in members) == modes
    barrier = threading.Barrier(4)

    def step(member):
        barrier.wait()
        return member.step(weight=member.seed**2)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(step, member) for member in members]
    if hopeless:
        for member, future in zip(members, futures, strict=True):
            with pytest.raises(NoGroupError, match="nobody can reduce"):
                future.result()
            assert member.untouched
        return
    results = outcomes(futures)
    assert_averaged(members, results)
    aux = {member.id for member in members if member.averager.mode is Mode.AUX}
    assert results[0].gathered == {member.id: member.seed for member in members}
    assert results[0].weights == {m.id: 0 if m.id in aux else m.seed**2 for m in members}
    assert set(results[0].contributors) == {member.id for member in members} - aux
    assert all(member.untouched for member in members if member.id in aux)
    assert {result.attempts for result in results} == {1}


def test_a_group_closes_at_its_target_though_others_are_idle(swarms, team):
    *active, idle = team(swarms[:4], target_group_size=3)
    results = step_all(active)
    assert_averaged(active, results)
    assert len(results[0].peers) == 3
    assert idle.untouched


def test_a_group_waits_for_every_live_averager_and_no_longer(swarms, team):
    *early, late = team(swarms[1:])
    futures = [member.start() for member in early]
    early[0].wait_for_ready(4)
    assert late.swarm.name in early[0].averager.waiting_for()
    assert not any(future.done() for future in futures)
    assert_averaged([*early, late], outcomes([*futures, late.start()]))
    assert early[0].averager.waiting_for() == ""


def test_a_group_goes_without_the_idle_after_matchmaking_time(swarms, team):
    *active, idle = team(swarms[:3], matchmaking_time=0.3)
    results = step_all(active)
    assert_averaged(active, results)
    assert results[0].seconds >= 0.29
    assert idle.id not in results[0].peers


def test_a_group_stops_waiting_for_an_averager_that_closes(swarms, team):
    *active, idle = team(swarms[:3])
    futures = [member.start() for member in active]
    active[0].wait_for_ready(2)
    idle.averager.close()
    assert_averaged(active, outcomes(futures))


def test_an_averager_that_was_just_made_on_a_new_peer_is_waited_for(swarms, team):
    members = team(swarms[:2])
    for index in range(10):
        with Swarm(swarms[3].address, client_mode=index % 2 == 1) as swarm:
            everyone = [*members, team.add(swarm)]
            assert {len(result.peers) for result in step_all(everyone)} == {3}


def test_too_few_peers_get_an_error_that_says_who_is_missing(swarms, team):
    first, second, idle = team(swarms[:3], min_group_size=3, matchmaking_time=0)
    waiting = second.start()
    second.wait_for_ready(1)
    with pytest.raises(NoGroupError, match="3 peers needed, 2 ready") as caught:
        first.step(timeout=1)
    assert caught.match(r"peer-2 +alive, but has not called step\(\)")
    assert caught.match(r"peer-3 +alive, but has no averager")
    assert first.untouched
    assert_averaged([first, second, idle], outcomes([first.start(), waiting, idle.start()]))


def test_a_peer_alone_averages_with_itself_or_is_told_that_it_is_alone(team):
    with Swarm() as swarm:
        with pytest.raises(NoGroupError, match="No other peer is in this swarm"):
            team.add(swarm, prefix="pair").step(timeout=0.05)
        member = team.add(swarm, min_group_size=1)
        assert member.step().peers == (swarm.peer_id,)
        assert member.untouched


def test_more_peers_than_the_target_form_several_groups_that_mix(swarms, team):
    members = team(swarms[:4], target_group_size=2)
    pairs = []
    for _ in range(2):
        results = step_all(members)
        pairs.append({frozenset(result.peers) for result in results})
        assert sorted(map(len, pairs[-1])) == [2, 2]
    assert not pairs[0] & pairs[1]
    everyone = torch.stack([values(member.seed) for member in members]).mean(0)
    for member in members:
        torch.testing.assert_close(member.tensor, everyone)


@pytest.mark.parametrize(("side", "rounds"), [(2, 3), (3, 2)])
def test_peers_that_fill_a_grid_reach_the_global_mean(stack, team, side, rounds):
    members = team(stack.enter_context(local_swarm(side**rounds)), target_group_size=side)
    for _ in range(rounds):
        step_all(members)
    everyone = torch.stack([values(member.seed) for member in members]).mean(0)
    for member in members:
        torch.testing.assert_close(member.tensor, everyone)


def test_averagers_of_one_swarm_run_side_by_side(swarms, team):
    sizes = [SMALL, LARGE, LARGE + 1]
    groups = [team(swarms[2:], prefix=f"{team.prefix}/{size}", size=size) for size in sizes]
    futures = [[member.start() for member in group] for group in groups]
    for group, started in zip(groups, futures, strict=True):
        assert_averaged(group, outcomes(started))


def test_a_prefix_can_be_opened_again_after_close(swarms, team):
    for size in (SMALL, LARGE, SMALL):
        members = team(swarms[3:5], size=size)
        assert_averaged(members, step_all(members))
        for member in members:
            member.averager.close()
        until(lambda: not any(info.offers for swarm in swarms for info in swarm.peers()))


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"tensors": {"w": torch.zeros(300, 9)}}, r"'w'.*\(300, 9\) here, \(300, 4\) there"),
        ({"tensors": {"w": torch.zeros(300, 4).double()}}, "'w'.*float64 here, float32 there"),
        ({"tensors": {"w": torch.zeros(300, 4)}, "compression": "int8"}, "'w'.*int8.*none"),
    ],
)
def test_the_odd_model_is_told_how_it_differs_and_the_others_go_on(swarms, team, odd, words):
    others = [team.add(swarms[i], tensors={"w": torch.full((300, 4), i + 1.0)}) for i in (0, 2)]
    for swarm in (swarms[1], swarms[4]):
        loner = team.add(swarm, **odd)
        with pytest.raises(SchemaMismatchError, match=words):
            loner.step(timeout=None)
        assert not loner.tensors["w"].any()
        assert {len(result.peers) for result in step_all(others)} == {2}
        assert all(member.tensors["w"].eq(2).all() for member in others)
        loner.averager.close()


def test_two_peers_with_different_models_are_both_told(team):
    with local_swarm(2) as pair:
        members = [team.add(swarm, size=5 + index) for index, swarm in enumerate(pair)]
        for member in members:
            with pytest.raises(SchemaMismatchError, match=r"\([56],\) here, \([56],\) there"):
                member.step(timeout=None)


def test_an_auxiliary_peer_without_tensors_serves_one_model_after_another(swarms, team):
    aux = team.add(swarms[0], tensors=None, auxiliary=True)
    for size in (LARGE, SMALL):
        clients = team(swarms[4:], size=size)
        *results, served = step_all([*clients, aux])
        assert_averaged(clients, results)
        assert served.bytes_received == 2 * 4 * size
        for client in clients:
            client.averager.close()


def test_a_helper_waits_for_contributors_and_takes_no_seat_of_theirs(swarms, team):
    helpers = team(swarms[:2], tensors=None, auxiliary=True, helper=True, matchmaking_time=0)
    serving = [helper.start(timeout=None) for helper in helpers]
    helpers[0].wait_for_ready(2)
    clients = team(swarms[4:], target_group_size=2)
    results = step_all(clients)
    assert_averaged(clients, results)
    assert len(results[0].peers) == 3
    for helper, future in zip(helpers, serving, strict=True):
        if helper.id in results[0].peers:
            assert outcomes([future])[0].round_id == results[0].round_id
        else:
            assert future.cancel()


def test_peers_group_only_under_the_same_key(swarms, team):
    members = team(swarms[:4], target_group_size=2)
    futures = [m.start(rules=GroupRules(key=f"step {i % 2}")) for i, m in enumerate(members)]
    results = outcomes(futures)
    for side in (0, 1):
        assert_averaged(members[side::2], results[side::2])
        assert len(results[side].peers) == 2


def test_a_step_waits_only_for_the_peers_that_it_expects(swarms, team):
    *active, _ = team(swarms[:4])
    rules = GroupRules(expect=[member.id for member in active])
    assert_averaged(active, step_all(active, rules=rules))


def test_auxiliary_peers_do_not_count_as_contributors(swarms, team):
    node, other = team(swarms[:2], matchmaking_time=0)
    aux = team.add(swarms[2], auxiliary=True, matchmaking_time=0)
    rules = GroupRules(min_contributors=2)
    futures = [member.start(rules=rules) for member in (node, aux)]
    until(lambda: "2 contributors needed, 1 ready" in node.averager.waiting_for())
    assert_averaged([node, aux, other], outcomes([*futures, other.start(rules=rules)]))


def test_rules_replace_the_size_and_the_patience_for_one_step(swarms, team):
    member, _ = team(swarms[:2])
    assert member.step(rules=GroupRules(min_size=1, matchmaking_time=0)).peers == (member.id,)
    with pytest.raises(NoGroupError):
        member.step(timeout=0.1)


def test_without_regroup_a_failed_round_is_an_error(swarms, team):
    broken, *healthy = members = team(swarms[:3])
    broken.tensor[0] = torch.nan
    rules = GroupRules(expect=[member.id for member in members], regroup=False)
    for future in [member.start(rules=rules) for member in members]:
        with pytest.raises(RoundError):
            outcomes([future])
    assert all(member.untouched for member in healthy)


def test_matchmaking_timeout_ends_the_search_for_a_member_that_never_comes(swarms, team):
    waiting, absent = team(swarms[:2])
    rules = GroupRules(expect=[waiting.id, absent.id], exact=True, matchmaking_timeout=0.05)
    with pytest.raises(NoGroupError):
        outcomes([waiting.start(rules=rules, timeout=3600)])


def test_an_exact_group_takes_nobody_else_and_does_not_regroup(swarms, team):
    *chosen, outsider = team(swarms[:4])
    waiting = outsider.start()
    rules = GroupRules(expect=[member.id for member in chosen], exact=True)
    results = step_all(chosen, rules=rules)
    assert_averaged(chosen, results)
    assert waiting.cancel()
    for member in chosen:
        member.reset()
    chosen[0].tensor[0] = torch.nan
    for future in [member.start(rules=rules) for member in chosen]:
        with pytest.raises(RoundError):
            outcomes([future])
    assert all(member.untouched for member in chosen[1:])
