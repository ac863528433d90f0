import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.tensors.group import CHUNK, average, exchange, randn, run_round, same_bits, workspace
from zswarm.errors import ConfigError
from zswarm.tensors import host_copy, openmp
from zswarm.tensors.codecs import BUILT_IN
from zswarm.tensors.errors import BadPayload, NonFinite, Superseded
from zswarm.tensors.fence import Fence
from zswarm.tensors.workspace import Workspace
from zswarm.wire.scattered import Scattered
from zswarm.wire.schema import Schema, TensorSpec

TOLERANCE = {
    "none": 0,
    "lz4": 0,
    "fp16": 0.005,
    "bf16": 0.04,
    "int8": 0.04,
    "int4": 0.7,
    "int2": 3.5,
}


def zoo(seed, device="cpu"):
    def rand(*shape):
        return randn(*shape, seed=seed * 1000 + sum(shape)).to(device)

    tied = torch.nn.Parameter(rand(70, 300))
    return {
        "long": rand(50_001),
        "embedding": tied,
        "head": tied,
        "bf16": rand(20_000).bfloat16(),
        "fp16": rand(333).half(),
        "fp64": rand(9000).double(),
        "empty": rand(0, 3),
        "scalar": rand(),
        "transposed": rand(173, 211).T,
        "channels_last": rand(7, 31, 13, 17).contiguous(memory_format=torch.channels_last),
        "strided": rand(40_003)[1::2],
        "one of a column": rand(1, 5)[:, 2],
        "steps": torch.arange(9000, device=device) + seed,
        "mask": rand(100) > 0,
        **{f"tiny.{size}": rand(size) for size in range(1, 200, 7)},
    }


def check_zoo(peers, weights, compression, **options):
    before = [{name: t.detach().cpu().clone() for name, t in peer.items()} for peer in peers]
    average(peers, weights, compression, **options)
    for name, result in peers[0].items():
        assert all(same_bits(result, peer[name]) for peer in peers), name
        result = result.detach().cpu()
        if result.is_floating_point():
            mean = sum(w * peer[name].double() for w, peer in zip(weights, before, strict=True))
            tolerance = TOLERANCE[compression] + 4 * torch.finfo(result.dtype).eps
            torch.testing.assert_close(result.double(), mean / sum(weights), rtol=0, atol=tolerance)
        else:
            assert torch.equal(result, before[1][name])


@pytest.mark.parametrize("compression", BUILT_IN)
def test_every_kind_of_tensor_gets_the_weighted_mean_with_the_same_bits(compression):
    peers = [zoo(seed) for seed in range(4)]
    schema = Schema.decode(workspace(peers[0], compression).schema.encode())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_zoo(peers, [0, 1, 5, 2], compression, auxiliary=Workspace(schema, None))


def test_codecs_may_differ_between_tensors():
    peers = [{"w": randn(30_000, seed=s), "b": randn(500, seed=s)} for s in range(2)]
    exact = {name: (peers[0][name] + peers[1][name]) / 2 for name in "wb"}
    average(peers, compression=lambda name, size: "int4" if size > 1000 else "none")
    torch.testing.assert_close(peers[0]["b"], exact["b"])
    assert 0.01 < (peers[0]["w"] - exact["w"]).abs().max() < 0.7


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16])
def test_rare_dtypes_are_carried(dtype):
    peers = [[torch.full((size,), value).to(dtype) for size in (5, 999)] for value in (2.0, 4.0)]
    average(peers, compression="int4")
    assert all(t.float().eq(3 if dtype.is_floating_point else 2).all() for t in peers[1])


def test_an_empty_list_has_no_chunks():
    assert average([[], []])[0].sizes == []


def test_tied_tensors_travel_once_and_small_ones_share_chunks():
    shared = torch.zeros(1000)
    assert workspace([shared, shared.data]).wire_bytes == 4000
    sizes = workspace([torch.zeros(10) for _ in range(3000)]).begin(CHUNK, [1], 0).sizes
    assert sizes == [4 * CHUNK, 120_000 - 4 * CHUNK]


def test_chunks_of_wide_dtypes_are_no_larger():
    sizes = workspace([torch.zeros(CHUNK, dtype=torch.float64)]).begin(CHUNK, [1], 0).sizes
    assert sizes == [4 * CHUNK] * 2


def test_the_chunk_size_may_change_between_rounds():
    peers = [[torch.zeros(70_000), torch.zeros(99)] for _ in range(2)]
    spaces = [workspace(peer) for peer in peers]
    for step, chunk_elements in enumerate([2**14, 2**20, 2**15, 2**14], 1):
        for tensor in peers[0]:
            tensor += 2
        run_round(spaces, chunk_elements=chunk_elements)
        assert all(tensor.eq(step).all() for tensor in peers[1])


@pytest.mark.parametrize("weights", [[1e300, 3e300], [1e-310, 3e-310], [10**20, 3 * 10**20]])
def test_weights_may_have_any_magnitude(weights):
    peers = [[torch.full((5,), value)] for value in (0.0, 4.0)]
    average(peers, weights)
    assert peers[0][0].eq(3).all()


@pytest.mark.parametrize("order", [1, -1])
def test_a_tiny_weight_on_a_huge_value_still_counts(order):
    peers = [[torch.full((5,), 1e12)], [torch.ones(5)]][::order]
    average(peers, [1e-10, 1][::order])
    torch.testing.assert_close(peers[0][0], torch.full((5,), 101.0))


def test_equal_tensors_do_not_drift():
    start = randn(5000, seed=0)
    peers = [[start.clone()] for _ in range(7)]
    average(peers, [1, 2, 3, 0.1, 5, 6, 7])
    assert same_bits(peers[0][0], start)


def test_narrow_dtypes_accumulate_in_float32():
    peers = [[torch.tensor([value]).bfloat16()] for value in (1024.0, 1.0, 1.0, -1024.0)]
    average(peers)
    assert peers[0][0].item() == 0.5


@pytest.mark.parametrize("reduction", ["mean", "trimmed_mean", "centered_clip"])
@pytest.mark.parametrize("compression", BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_largest_finite_values_neither_overflow_nor_are_blamed(dtype, compression, reduction):
    top = torch.finfo(dtype).max
    signs = [[1, 1], [1, -1], [1, 1], [1, -1]]
    peers = [[torch.tensor(pair * 200, dtype=dtype) * top] for pair in signs]
    average(peers, None, compression, reduction)
    result = peers[0][0].double() / top
    expected = torch.tensor([1.0, 0.0] * 200, dtype=torch.float64)
    torch.testing.assert_close(result, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("reduction", ["mean", "trimmed_mean", "centered_clip"])
@pytest.mark.parametrize("compression", BUILT_IN)
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("poison", [float("nan"), float("-inf")])
def test_a_nonfinite_contributor_and_its_tensor_are_named(poison, culprit, compression, reduction):
    peers = [{"a": torch.ones(300), "b": torch.ones(300)} for _ in range(3)]
    peers[culprit]["b"][77] = poison
    spaces = [workspace(peer, compression, reduction) for peer in peers]
    with pytest.raises(NonFinite) as caught:
        exchange(spaces, [1e-300, 1e300, 1])
    assert caught.value.index == culprit
    assert spaces[culprit].begin(CHUNK, [1], 0).nonfinite_name(0) == "b"
    assert spaces[1].begin(CHUNK, [1], 0).nonfinite_name(0) is None


def test_a_contributor_of_weight_zero_may_hold_nan_and_adopts_the_mean():
    peers = [[torch.full((9,), value)] for value in (float("nan"), 2.0)]
    average(peers, [0, 1])
    assert peers[0][0].eq(2).all()


@pytest.mark.parametrize("compression", BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_payload_of_the_wrong_length_is_blamed_on_its_sender(compression, dtype):
    attempt = workspace([(randn(999, seed=0) * 99).to(dtype)], compression).begin(CHUNK, [1] * 3, 0)
    good = bytes(attempt.encode(0))
    for bad in (good[:-1], good + b"1234", b"", None):
        with pytest.raises(BadPayload) as caught:
            attempt.reduce(0, [None, good, bad])
        assert caught.value.index == 2
        with pytest.raises(BadPayload) as caught:
            attempt.store(0, bad)
        assert caught.value.index is None


def test_results_that_no_reducer_can_have_made_are_refused():
    with pytest.raises(BadPayload, match="bool"):
        workspace([torch.zeros(3, dtype=torch.bool)]).begin(CHUNK, [1], 0).store(0, b"\0\2\1")
    attempt = workspace([torch.zeros(128).half()], "int8").begin(CHUNK, [1], 0)
    with pytest.raises(BadPayload, match="NaN"):
        attempt.store(0, b"\xff" * attempt.sizes[0])


@pytest.mark.parametrize("compression", BUILT_IN)
def test_unaligned_payloads_are_read_and_left_as_they_were(compression):
    theirs = workspace([randn(2**17, seed=1)], compression).begin(2**17, [1, 1], 1)
    ours = workspace([randn(2**17, seed=0)], compression).begin(2**17, [1, 1], 0)
    payload = bytes(theirs.encode(0))
    expected = bytes(ours.reduce(0, [None, payload]))
    shifted = memoryview(b"x" + payload)[1:]
    assert bytes(ours.reduce(0, [None, shifted])) == expected
    assert shifted == payload == bytes(theirs.encode(0))


def test_a_contiguous_chunk_is_sent_without_a_copy():
    tensor = torch.zeros(3 * CHUNK)
    payload = workspace([tensor]).begin(CHUNK, [1], 0).encode(1)
    tensor.fill_(1)
    assert bytes(payload) == torch.ones(CHUNK).numpy().tobytes()


@pytest.mark.parametrize("compression", BUILT_IN)
def test_payloads_stay_intact_for_as_long_as_they_are_held(compression):
    attempt = workspace([randn(5000, seed=s) for s in range(40)], compression).begin(CHUNK, [1], 0)
    chunks = range(len(attempt.sizes))
    copies = [bytes(attempt.encode(chunk)) for chunk in chunks]
    payloads = map(attempt.encode, chunks)
    held = [p if isinstance(p, Scattered) else memoryview(p)[:] for p in payloads]
    gc.collect(0)
    for chunk in chunks:
        attempt.reduce(chunk, [None])
    assert [bytes(view) for view in held] == copies


def test_tensors_are_untouched_until_the_commit_and_by_an_incomplete_one():
    peers = [[torch.full((40_000,), value)] for value in (0.0, 2.0)]
    spaces = [workspace(peer, "int8") for peer in peers]
    exchange(spaces)
    partial = spaces[0].begin(CHUNK, [1, 1], 0)
    partial.store(0, spaces[1].begin(CHUNK, [1, 1], 1).encode(0))
    with pytest.raises(RuntimeError, match="1 of 3"):
        partial.commit()
    assert peers[0][0].eq(0).all()


def test_an_interrupt_during_the_commit_leaves_no_mix(monkeypatch):
    peers = [[torch.full((3,), v), torch.full((3, 3), v).T] for v in (0.0, 2.0)]
    attempt = exchange([workspace(peer) for peer in peers])[0]
    pairs, calls = host_copy.pairs, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return pairs(*arguments)

    monkeypatch.setattr(host_copy, "pairs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        attempt.commit()
    assert all(tensor.eq(1).all() for tensor in peers[0])


def test_a_late_call_of_an_abandoned_round_cannot_reach_the_next():
    peers = [[torch.full((8,), value)] for value in (0.0, 2.0)]
    spaces = [workspace(peer) for peer in peers]
    abandoned = spaces[0].begin(CHUNK, [1, 1], 0)
    current = exchange(spaces)[0]
    with pytest.raises(Superseded):
        abandoned.store(0, bytes(32))
    current.commit()
    assert peers[0][0].eq(1).all()


def test_closing_the_fence_waits_for_the_calls_inside():
    fence, order = Fence(), []
    closer = threading.Thread(target=lambda: (fence.close(), order.append("closed")))

    def refused():
        try:
            with fence:
                return False
        except Superseded:
            return True

    with ThreadPoolExecutor(1) as pool, fence:
        closer.start()
        while not pool.submit(refused).result():
            pass
        order.append("left")
    closer.join()
    assert order == ["left", "closed"]


@pytest.mark.skipif(openmp._set_num_threads is None, reason="this torch does not use OpenMP")
def test_torch_is_serial_only_inside_a_call_and_only_on_that_thread():
    def observe():
        torch.get_num_threads()
        openmp.restore(3)
        with Fence():
            inside = torch.get_num_threads()
        return inside, torch.get_num_threads()

    before = torch.get_num_threads()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(observe).result() == (1, 3)
    assert torch.get_num_threads() == before


def test_rounds_go_on_after_a_release():
    peers = [[torch.full((40_000,), value)] for value in (0.0, 2.0)]
    spaces = [workspace(peer) for peer in peers]
    attempt = exchange(spaces)[0]
    spaces[0].release()
    with pytest.raises(Superseded):
        attempt.commit()
    run_round(spaces)
    assert peers[0][0].eq(1).all()


def test_rebound_storage_is_followed_at_the_start_and_at_the_commit():
    ours, theirs = torch.nn.Parameter(torch.zeros(4, 4)), torch.zeros(4, 4)
    spaces = [workspace([ours]), workspace([theirs])]
    run_round(spaces)
    ours.data = torch.arange(16.0).view(4, 4)
    run_round(spaces)
    ours.data = ours.data.T
    spaces[0].check()
    members = exchange(spaces)
    ours.data = torch.zeros(4, 4)
    members[0].commit()
    assert torch.equal(ours, (theirs + theirs.T) / 2)
    assert ours[3, 3] == 7.5


def test_storage_that_moves_after_the_check_is_not_read_stale():
    ours, theirs = torch.zeros(4), torch.zeros(4)
    spaces = [workspace([ours]), workspace([theirs])]
    run_round(spaces)
    spaces[0].check()
    ours.share_memory_().fill_(2)
    run_round(spaces)
    assert ours.eq(1).all() and theirs.eq(1).all()


def test_a_changed_dtype_is_refused_before_anything_is_written():
    layers = [torch.nn.Linear(3, 3) for _ in range(2)]
    spaces = [workspace(dict(layer.named_parameters())) for layer in layers]
    attempt, bias = exchange(spaces)[0], layers[0].bias.clone()
    layers[0].weight.data = layers[0].weight.data.half()
    for call in (attempt.commit, spaces[0].check):
        with pytest.raises(ConfigError, match="'weight' is float16 now, float32 before"):
            call()
    assert torch.equal(layers[0].bias, bias)


def test_a_pending_backward_survives_the_commit():
    peers = [[torch.nn.Parameter(torch.full((3, 3), v).T) for _ in "ab"] for v in (0.0, 2.0)]
    peers[0][1].data = peers[0][1].data.contiguous()
    loss = (peers[0][0] * peers[0][1]).sum()
    average(peers)
    loss.backward()
    assert peers[0][0].grad is not None


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_inference_mode_on_one_thread_does_not_hinder_others(compression):
    with torch.inference_mode():
        tensors = [torch.full((n,), 127.0) for n in (5, 70_000)] + [torch.ones(9, 9).T * 127]
        space = workspace(tensors, compression, error_feedback=True)
        attempt = space.begin(CHUNK, [1, 1], 0)
        attempt.encode(0)
    zeros = workspace([torch.zeros_like(t) for t in tensors], compression).begin(CHUNK, [1, 1], 1)
    with ThreadPoolExecutor(3) as pool:
        chunks = range(len(attempt.sizes))
        list(pool.map(lambda chunk: attempt.reduce(chunk, [None, zeros.encode(chunk)]), chunks))
        pool.submit(attempt.commit).result()
    assert all(tensor.eq(63.5).all() for tensor in tensors)


def test_only_plain_means_of_contiguous_cpu_tensors_run_inline():
    def inline(tensor, *arguments):
        return workspace([tensor], *arguments).begin(CHUNK, [1], 0).inline

    square = torch.zeros(99, 99)
    assert inline(square)
    assert not inline(square.T)
    assert not inline(square, "int8")
    assert not inline(square, "none", "trimmed_mean")


def test_an_auxiliary_reducer_allocates_for_chunks_and_not_for_the_schema():
    space = Workspace(Schema([TensorSpec("0", (2**36,), "float32")]), None)
    attempt = space.begin(2**20, [1, 1], None)
    rows = [torch.full((2**20,), value).numpy().tobytes() for value in (0.0, 2.0, 1.0)]
    assert bytes(attempt.reduce(len(attempt.sizes) - 1, rows[:2])) == rows[2]


def test_an_auxiliary_reducer_says_what_it_does_not_know():
    with pytest.raises(ConfigError, match="custom codec 'topk'"):
        Workspace(Schema([TensorSpec("0", (9,), "float32", "topk")]), None)
    with pytest.raises(ConfigError, match="reduction 'krum'"):
        Workspace(Schema([], "krum"), None)


@pytest.mark.parametrize(
    ("chunk_elements", "weights", "own", "word"),
    [
        (20_000, [1], 0, "chunk_elements"),
        (2**22, [1], 0, "chunk_elements"),
        (CHUNK, [0, 0], 0, "weights"),
        (CHUNK, [1, float("nan")], 0, "weights"),
        (CHUNK, [1, -1], 0, "weights"),
        (CHUNK, [1], 1, "own"),
    ],
)
def test_begin_names_a_bad_argument(chunk_elements, weights, own, word):
    with pytest.raises(ConfigError, match=word):
        workspace([torch.zeros(1)]).begin(chunk_elements, weights, own)
