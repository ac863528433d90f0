import pytest
import torch

from tests.tensors.group import average
from zswarm.errors import ConfigError
from zswarm.tensors.tensorset import TensorSet


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (torch.zeros(3), r"pass \[tensor\]"),
        (None, "tensors must be"),
        ("weights", "tensors must be"),
        (torch.nn.Linear(1, 1), "named_parameters"),
        (list(torch.nn.Linear(1, 1).named_parameters()), "in a dict"),
        ({torch.zeros(1)}, "order"),
        ({3: torch.zeros(1)}, "keys of tensors"),
        ({"\ud800": torch.zeros(1)}, "keys of tensors"),
        ([torch.zeros(1), 2.0], r"tensors\[1\] is a float"),
        ({"a\nb": torch.eye(2).to_sparse()}, r"tensors\['a\\nb'\] is sparse"),
        ([torch.zeros(1, device="meta")], "meta"),
        ([torch.zeros(1, dtype=torch.complex64)], "complex"),
        ([torch.zeros(1).expand(4)], "overlapping"),
        ([torch.zeros(9).unfold(0, 3, 1)], "overlapping"),
        ([torch.nn.LazyLinear(2).weight], "lazy"),
    ],
)
def test_bad_tensors_are_named_with_a_remedy(tensors, words):
    with pytest.raises(ConfigError, match=words):
        TensorSet(tensors)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compression": "gzip"}, "compression must be one of .*'gzip'"),
        ({"compression": None}, "compression must be"),
        ({"compression": lambda name, size: 8}, "compression for tensor 'w' must be"),
        ({"reduction": "median"}, "reduction must be one of"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ConfigError, match=words):
        TensorSet({"w": torch.zeros(1)}, **options)


def test_a_generator_is_read_once_and_a_mapping_keeps_the_users_order():
    layer = torch.nn.Linear(2, 3)
    assert TensorSet(layer.parameters()).given[0] is layer.weight
    named = TensorSet(dict(layer.named_parameters()))
    assert (list(named.given), named.names) == (["weight", "bias"], ["bias", "weight"])
    assert named.tensors[0] is layer.bias


def test_mappings_are_matched_by_name_whatever_their_order_and_wrappers():
    ours = {"a": torch.zeros(2), "z": torch.full((2,), 10.0)}
    theirs = {"module._orig_mod.z": torch.full((2,), 20.0), "module._orig_mod.a": torch.ones(2)}
    assert TensorSet(ours).schema.digest == TensorSet(theirs).schema.digest
    average([ours, theirs])
    assert (ours["a"][0], ours["z"][0]) == (0.5, 15)


def test_only_the_very_same_view_is_a_tie():
    square, empty = torch.zeros(3, 3), torch.zeros(0)
    tensors = [square, square.detach(), square.T, square[0], empty, empty]
    assert [e.tie for e in TensorSet(tensors).schema.entries] == [None, 0, None, None, None, None]


def test_refresh_follows_moves_and_refuses_other_shapes_and_ties():
    one = torch.zeros(4)
    tensor_set = TensorSet([one, one.detach()])
    tensor_set.refresh()
    assert tensor_set.binding == 0
    one.data = torch.ones(4)
    with pytest.raises(ConfigError, match="tensor 1 is not tied now, tied to tensor 0 before"):
        tensor_set.refresh()
    tensor_set.given[1] = one
    tensor_set.refresh()
    assert tensor_set.binding == 1 and tensor_set.tensors[1] is one
    one.data = one.data.view(2, 2)
    with pytest.raises(ConfigError, match=r"tensor 0 is \(2, 2\) now, \(4,\) before"):
        tensor_set.refresh()
    tensor_set.given[0] = None
    with pytest.raises(ConfigError, match="NoneType"):
        tensor_set.refresh()
