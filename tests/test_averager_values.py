import os

import numpy as np
import pytest
import torch

from tests.averaging import LARGE, assert_averaged, outcomes, same_bits, step_all, values
from zswarm import ConfigError, GroupRules, NonFiniteError
from zswarm.testing import local_swarm

# The error of one encoding that docs/compression.md states, as a share of the largest value.
ERRORS = {"none": 0, "lz4": 0, "fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 253, "int4": 1 / 13.99}


def awkward(seed):
    tied = values(seed, 600)
    return {
        "bf16": values(seed, 40_000).bfloat16(),
        "fp16": values(seed, 33).half(),
        "fp64": values(seed, 40_000).double() * (1 + 1e-12),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(float(seed)),
        "transposed": values(seed, 60_000).view(200, 300).t(),
        "strided": values(seed, 100)[::3],
        "parameter": torch.nn.Parameter(values(seed, 70)),
        "tied": tied,
        "tied again": tied,
        "count": torch.tensor([2**40 + seed, -seed]),
        "mask": torch.arange(9) % seed == 0,
    }


def test_tensors_of_any_dtype_shape_and_stride_are_averaged_in_place(swarms, team):
    members = [team.add(swarms[2 + seed], tensors=awkward(seed)) for seed in (1, 2, 3)]
    places = [[tensor.data_ptr() for tensor in m.tensors.values()] for m in members]
    step_all(members, weights=[1, 2, 5])
    assert places == [[tensor.data_ptr() for tensor in m.tensors.values()] for m in members]
    for name, tensor in members[0].tensors.items():
        assert all(same_bits(member.tensors[name], tensor) for member in members)
        given = [awkward(seed)[name].detach() for seed in (1, 2, 3)]
        if tensor.is_floating_point():
            mean = (given[0].double() + 2 * given[1].double() + 5 * given[2].double()) / 8
            exact = {"rtol": 0, "atol": 1e-14} if name == "fp64" else {}
            torch.testing.assert_close(tensor.detach(), mean.to(tensor.dtype), **exact)
        else:
            assert any(torch.equal(tensor, one) for one in given)
    assert members[0].tensors["parameter"].requires_grad


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors")
def test_thousands_of_tiny_tensors_cost_no_more_messages_or_descriptors_than_one(team):
    def cost(pair, pieces):
        members = [
            team.add(swarm, prefix=str(pieces), tensors=[t.clone() for t in whole.chunk(pieces)])
            for swarm, whole in zip(pair, (values(1, 30_000), values(2, 30_000)), strict=True)
        ]
        step_all(members)
        for member in members:
            torch.testing.assert_close(
                torch.cat(member.tensors), (values(1, 30_000) + values(2, 30_000)) / 2
            )
        before = pair[0].stats()["messages_received"]
        step_all(members)
        return pair[0].stats()["messages_received"] - before, len(os.listdir("/proc/self/fd"))

    with local_swarm(2, shared_memory=False) as pair:
        one, many = cost(pair, 1), cost(pair, 3000)
    assert many[0] <= one[0] + 10
    assert many[1] <= one[1] + 10


@pytest.mark.parametrize("codec", ERRORS)
def test_every_codec_gives_identical_bits_within_its_stated_error(swarms, team, codec):
    def extremes(seed):
        noise = values(seed, 50_000)
        return [noise, noise * 0, noise * 0 + 3.25 * seed, noise * 1e-8, noise * 1e6]

    given = [extremes(seed) for seed in (1, 2, 3)]
    members = [team.add(swarms[1 + i], tensors=extremes(i), compression=codec) for i in (1, 2, 3)]
    aux = team.add(swarms[0], tensors=None, auxiliary=True)
    step_all([*members, aux], weights=[1, 2, 1, 0])
    for index, tensor in enumerate(members[0].tensors):
        assert all(same_bits(member.tensors[index], tensor) for member in members)
        a, b, c = (tensors[index].double() for tensors in given)
        largest = torch.stack([a, b, c]).abs().max()
        assert (tensor - (a + 2 * b + c) / 4).abs().max() <= (2 * ERRORS[codec] + 1e-6) * largest


def test_each_tensor_travels_under_its_own_codec(swarms, team):
    members = [
        team.add(
            swarms[seed],
            tensors={"weight": values(seed, LARGE), "bias": values(seed, 5000)},
            compression=lambda name, size: "int4" if name == "weight" else "none",
        )
        for seed in (1, 2)
    ]
    result, _ = step_all(members)
    assert result.bytes_sent < 4 * LARGE / 5
    for name, size, exact in (("bias", 5000, True), ("weight", LARGE, False)):
        assert torch.equal(members[0].tensors[name], members[1].tensors[name])
        mean = (values(1, size) + values(2, size)) / 2
        assert torch.allclose(members[0].tensors[name], mean, atol=1e-6) == exact


@pytest.mark.parametrize("secret", [None, "k" * 64], ids=["plain", "secret"])
def test_tcp_and_shared_memory_give_the_same_bits(team, secret):
    held, on_the_wire = [], []
    for shared in (False, True):
        with local_swarm(2, shared_memory=shared, secret=secret) as pair:
            members = [team.add(pair[i], tensors=[values(i, 1_000_000)]) for i in (0, 1)]
            for _ in range(3):
                step_all(members, weights=[1, 3])
            held += [member.tensor for member in members]
            on_the_wire.append(pair[0].stats())
    assert all(torch.equal(tensor, held[0]) for tensor in held)
    torch.testing.assert_close(held[0], (values(0, 1_000_000) + 3 * values(1, 1_000_000)) / 4)
    assert on_the_wire[0]["shared_bytes_sent"] == 0
    assert on_the_wire[1]["shared_bytes_sent"] > 0 or not hasattr(os, "memfd_create")


def test_a_contributor_of_weight_zero_adopts_the_mean_even_if_it_holds_nan(swarms, team):
    members = team(swarms[2:], size=LARGE)
    members[0].tensor.fill_(torch.nan)
    results = step_all(members, weights=[0, 2, 0, 1])
    assert_averaged(members, results)
    assert results[2].bytes_sent == 0


def test_nothing_changes_if_all_weights_are_zero(swarms, team):
    members = team(swarms[2:])
    assert {len(result.peers) for result in step_all(members, weights=[0] * 4)} == {4}
    assert all(member.untouched for member in members)


@pytest.mark.parametrize("weights", [[1e-300, 3e-300], [1e299, 3e299]])
def test_only_the_ratio_of_weights_matters(swarms, team, weights):
    members = team(swarms[:2])
    step_all(members, weights=weights)
    torch.testing.assert_close(members[0].tensor, (values(1) + 3 * values(2)) / 4)


def test_every_member_gets_all_gathered_values(swarms, team):
    members = team(swarms[2:])
    sent = [None, {"loss": 0.5, 3: [b"x"]}, torch.arange(5000), np.eye(3)]
    for result in outcomes([m.start(gather=g) for m, g in zip(members, sent, strict=True)]):
        got = [result.gathered[member.id] for member in members]
        assert got[:2] == sent[:2]
        assert torch.equal(got[2], sent[2])
        assert np.array_equal(got[3], sent[3])


def test_each_of_n_nodes_sends_its_fair_share_of_bytes(swarms, team):
    members = team(swarms[:4], size=2**20, bandwidth=1000)
    for result in step_all(members):
        assert result.bytes_sent == result.bytes_received == 2 * 3 / 4 * 4 * 2**20


def test_a_slow_link_reduces_less(swarms, team):
    members = [*team(swarms[:3], size=2**20, bandwidth=1000)]
    members.append(team.add(swarms[3], size=2**20, bandwidth=50))
    results = step_all(members)
    assert_averaged(members, results)
    assert results[3].bytes_sent == 4 * 2**20


@pytest.mark.parametrize("codec", ["none", "int8"])
@pytest.mark.parametrize(("culprit", "poison"), [(0, torch.nan), (2, -torch.inf)])
def test_a_contributor_with_a_nan_is_told_where_and_the_others_go_on(
    swarms, team, codec, culprit, poison
):
    members = [
        team.add(
            swarm,
            tensors={name: torch.full([LARGE // 3], i + 1.0) for name in ("a", "b.weight", "c")},
            compression=codec,
        )
        for i, swarm in enumerate(swarms[2:5])
    ]
    sick = members[culprit]
    sick.tensors["b.weight"][-1] = poison
    futures = [member.start() for member in members]
    with pytest.raises(NonFiniteError, match="'b.weight' holds NaN or infinity"):
        outcomes([futures.pop(culprit)])
    members.remove(sick)
    assert sick.tensors["a"].eq(culprit + 1).all()
    for member, result in zip(members, outcomes(futures), strict=True):
        assert (set(result.peers), result.attempts) == ({m.id for m in members}, 2)
        for tensor in member.tensors.values():
            assert (tensor - (5 - culprit) / 2).abs().max() < 0.03


def test_a_robust_reduction_withstands_and_names_a_wild_contributor(swarms, team):
    members = team(swarms, reduction="trimmed_mean")
    members[3].tensor.mul_(1000)
    for member, result in zip(members, step_all(members), strict=True):
        assert list(result.outliers) == [members[3].id]
        assert member.tensor.abs().max() < 5


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_max_norm_ratio_leaves_a_wild_contributor_out(swarms, team, caplog, compression):
    members = team(swarms[2:], max_norm_ratio=10, compression=compression)
    mean = torch.stack([member.tensor for member in members[:3]]).mean(0)
    members[3].tensor.mul_(1000)
    for member, result in zip(members, step_all(members), strict=True):
        assert result.left_out == {members[3].id: pytest.approx(1000, rel=0.2)}
        assert result.weights[members[3].id] == 0
        assert (member.tensor - mean).abs().max() < 0.05
    assert "only" not in caplog.text


def test_a_false_norm_gets_past_max_norm_ratio_but_not_past_a_robust_reduction(swarms, team):
    members = team(swarms[:4], max_norm_ratio=10, reduction="centered_clip")
    lie = GroupRules(norm=float(members[3].tensor.norm()))
    members[3].tensor.mul_(1000)
    futures = [member.start() for member in members[:3]] + [members[3].start(rules=lie)]
    for member, result in zip(members, outcomes(futures), strict=True):
        assert not result.left_out and list(result.outliers) == [members[3].id]
        assert member.tensor.abs().max() < 5


@pytest.mark.parametrize(
    ("option", "warning"),
    [
        ({"reduction": "centered_clip"}, "reduction='centered_clip' took the plain mean"),
        ({"reduction": "trimmed_mean"}, "reduction='trimmed_mean' took the plain mean"),
        ({"max_norm_ratio": 10}, "max_norm_ratio could not tell"),
    ],
)
def test_too_few_contributors_to_protect_are_a_warning(swarms, team, caplog, option, warning):
    members = team(swarms[:3], **option)
    step_all(members)
    assert warning not in caplog.text
    outcomes([member.start(weight=index) for index, member in enumerate(members)])
    assert "only 2 of the peers contributed" in caplog.text and warning in caplog.text


def test_a_step_follows_new_memory_and_refuses_a_new_shape(swarms, team):
    members = team(swarms[:2])
    members[0].tensor.data = members[0].tensor.clone()
    assert_averaged(members, step_all(members))
    members[0].tensor.data = torch.zeros(3)
    with pytest.raises(ConfigError, match="tensors changed"):
        members[0].step()
    with members[0].averager.get_tensors() as (tensor,):
        tensor.data = values(1)
    members[1].reset()
    assert_averaged(members, step_all(members))
