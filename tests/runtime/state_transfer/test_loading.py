"""Who gives what to whom, on real sockets."""

import io
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.runtime.state_transfer.peers import ELEMENTS, MIB, SIZE, linux_only, segments, weights
from tests.waiting import until
from zswarm import ConfigError, NoDonorError, SchemaMismatchError


def step_together(*peers):
    for future in [peer.averager.step(wait=False, timeout=30) for peer in peers]:
        future.result()


PAIR = {"target_group_size": 2, "matchmaking_time": 0.5}


@pytest.mark.parametrize("secret", [None, "a secret for the tests of state transfer"])
def test_tensors_and_optimizer_state_arrive_bit_identical(cluster, secret):
    cluster.options["secret"] = secret
    models = [torch.nn.Sequential(torch.nn.Linear(90, 90), torch.nn.BatchNorm1d(90)) for _ in "ab"]
    adam = torch.optim.Adam(models[0].parameters())
    models[0](torch.randn(4, 90)).square().mean().backward()
    adam.step()
    donor, joiner = (cluster.peer(model.state_dict()) for model in models)
    donor.averager.metadata = {"adam": adam.state_dict(), 7: "seven"}

    loaded = joiner.load()

    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    for metadata in (loaded.metadata, joiner.averager.metadata):
        assert metadata[7] == "seven"
        assert metadata["adam"]["param_groups"] == adam.state_dict()["param_groups"]
        state = metadata["adam"]["state"]
        torch.testing.assert_close(state, adam.state_dict()["state"], rtol=0, atol=0)
    assert loaded.donors == (donor.id,)


def test_a_sparse_state_travels_compressed(cluster):
    sparse = torch.zeros(ELEMENTS)
    sparse[::1000] = 1.5
    cluster.peer([sparse])
    joiner = cluster.joiner()
    assert joiner.load().bytes_received < SIZE / 20
    assert joiner.holds(sparse)


@linux_only
@pytest.mark.parametrize(("ours", "theirs"), [(True, True), (True, False), (False, True)])
def test_on_one_machine_the_snapshot_is_read_directly_if_both_allow_it(cluster, ours, theirs):
    donor, joiner = cluster.donor(shared_memory=theirs), cluster.joiner(shared_memory=ours)
    joiner.load()
    assert joiner.holds(weights())
    assert (donor.count("bytes_sent") == 0) == (ours and theirs)


@pytest.mark.parametrize(("donor", "joiner"), [*itertools.product([True, False], repeat=2)])
def test_clients_and_listeners_give_and_get_the_state(cluster, donor, joiner):
    cluster.donor(client_mode=donor)
    peer = cluster.joiner(client_mode=joiner)
    peer.load(timeout=30)
    assert peer.holds(weights())


def test_a_faster_donor_gives_more(cluster):
    slow = cluster.donor(behind=cluster.throttle(rate=MIB))
    fast = cluster.donor(behind=cluster.throttle(rate=8 * MIB))
    joiner = cluster.joiner()
    loaded = joiner.load()
    assert joiner.holds(weights())
    assert loaded.donors == (fast.id, slow.id)


def test_donors_that_differ_at_one_version_are_never_mixed(cluster):
    odd, twins = cluster.donor(seed=2), [cluster.donor(), cluster.donor()]
    odd.averager.metadata = None  # an edit, which does not make it newer
    joiner = cluster.joiner()
    assert set(joiner.load().donors) <= {twin.id for twin in twins}
    assert joiner.holds(weights())


def test_ten_joiners_share_one_snapshot_of_each_of_the_newest_donors(cluster):
    links = [cluster.throttle() for _ in "ab"]
    small = ELEMENTS // 4
    newest = [cluster.peer([weights(1, small)], averager=PAIR, behind=link) for link in links]
    step_together(*newest)
    for link in links:
        link.hold_after = 100_000  # one chunk for each joiner
    behind = cluster.peer([weights(2, small)])
    joiners = [cluster.joiner(small) for _ in range(10)]

    futures = [joiner.load(wait=False) for joiner in joiners]
    until(lambda: all(joiner.count("bytes_received") > 130_000 for joiner in joiners))
    for link in links:
        link.open()

    for joiner, future in zip(joiners, futures, strict=True):
        assert set(future.result().donors) == {donor.id for donor in newest}
        assert joiner.holds(newest[0].tensors[0])
    assert [donor.count("snapshots") for donor in (*newest, behind)] == [1, 1, 0]


def test_a_donor_goes_on_with_rounds_while_a_joiner_downloads(cluster):
    link = cluster.throttle()
    donor = cluster.donor(averager=PAIR, behind=link)
    partner = cluster.donor(averager={**PAIR, "allow_state_sharing": False})
    step_together(donor, partner)
    link.hold_after = SIZE // 2
    joiner = cluster.joiner()

    future = joiner.load(wait=False)
    assert link.holding.wait(30)
    for _ in range(3):
        with donor.averager.get_tensors():
            donor.tensors[0].add_(1)
        step_together(donor, partner)
    assert not future.done()
    link.open()

    future.result()
    assert joiner.holds(weights()) and not donor.holds(weights())


def test_a_state_that_is_edited_all_the_time_never_arrives_torn(cluster):
    tensors = [torch.zeros(100_000) for _ in range(4)]
    donor, stop = cluster.peer(tensors), threading.Event()
    joiner = cluster.peer([torch.full_like(tensor, -1) for tensor in tensors])

    def train():
        while not stop.is_set():
            with donor.averager.get_tensors():
                for tensor in tensors:
                    tensor.add_(1)

    seen = set()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            while len(seen) < 10 and not training.done():
                joiner.load(timeout=30)
                (value,) = torch.cat(joiner.tensors).unique().tolist()
                seen.add(value)
        finally:
            stop.set()
    training.result()


def test_a_reset_connection_does_not_end_a_load(cluster):
    link = cluster.throttle(hold_after=SIZE // 2)
    cluster.donor(behind=link)
    joiner = cluster.joiner()
    future = joiner.load(wait=False, timeout=30)
    assert link.holding.wait(30)
    link.reset()
    assert future.result().bytes_received < 1.4 * SIZE
    assert joiner.holds(weights())


def test_without_a_donor_the_error_explains_each_peer(cluster):
    cluster.peer(None, averager={"auxiliary": True}, name="helper")
    private = cluster.donor(averager={"allow_state_sharing": False}, name="private")
    cluster.donor(averager={"prefix": "other"}, name="elsewhere")
    joiner = cluster.joiner()
    with pytest.raises(NoDonorError) as caught:
        joiner.load()
    for row in ("helper +is an auxiliary", "private +has allow_state", "elsewhere +has nothing"):
        caught.match(row)
    private.averager.allow_state_sharing = True
    assert joiner.load().donors == (private.id,)


def test_another_model_is_named_before_anything_is_copied(cluster):
    donor = cluster.peer({"bias": torch.ones(3), "weight": torch.ones(3, 9)}, name="gpu-7")
    joiner = cluster.peer({"bias": torch.zeros(3), "weight": torch.zeros(3, 4)})
    with pytest.raises(SchemaMismatchError, match=r"gpu-7.*'weight' is \(3, 4\) here, \(3, 9\)"):
        joiner.load()
    assert donor.count("snapshots") == 0


def test_another_compression_is_no_obstacle(cluster):
    cluster.donor(averager={"compression": "int8"})
    joiner = cluster.joiner()
    joiner.load()
    assert joiner.holds(weights())


@linux_only
def test_a_donor_whose_metadata_cannot_travel_says_so(cluster):
    donor, joiner, metadata = cluster.donor(), cluster.joiner(), {}
    donor.averager.metadata = metadata
    metadata["seen"] = {1, 2}
    with pytest.raises(NoDonorError, match=r"could not make a snapshot.*metadata\['seen'\]"):
        joiner.load()
    assert not segments()


def test_progress_rises_to_the_total(cluster):
    cluster.donor(behind=cluster.throttle(rate=20 * MIB))
    reports = []
    cluster.joiner().load(progress=lambda done, total: reports.append((done, total)))
    assert len(reports) > 1 and reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1] >= SIZE


@pytest.mark.parametrize(
    ("progress", "terminal", "bar"),
    [(None, True, True), (None, False, False), (False, True, False), (True, False, True)],
)
def test_a_bar_shows_on_a_terminal_or_on_request(cluster, monkeypatch, progress, terminal, bar):
    cluster.donor()
    joiner, screen = cluster.joiner(), io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    joiner.load(progress=progress)
    assert ("state of 'run': 100%" in screen.getvalue()) == bar


@pytest.mark.parametrize(
    "options", [{"timeout": -1}, {"timeout": "3"}, {"timeout": float("nan")}, {"progress": "yes"}]
)
def test_a_bad_argument_is_named(cluster, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        cluster.joiner().load(**options)


def test_an_auxiliary_peer_cannot_load(cluster):
    with pytest.raises(ConfigError, match="auxiliary"):
        cluster.peer(None, averager={"auxiliary": True}).load()
