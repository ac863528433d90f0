import copy
import errno
import weakref

import pytest
import torch

import zswarm
from tests.optim.kit import adam, assert_same, batch, network, values
from tests.waiting import until
from zswarm.export import kept_state
from zswarm.wire import training

BATCHES = {"target_batch_size": 4, "inner": adam}
each_method = pytest.mark.parametrize(
    "method", [BATCHES, {"sync_every": 2, "inner": adam}], ids=["optimizer", "diloco"]
)


@pytest.fixture
def keep(yard, tmp_path):
    def start(run_id="run", **options):
        options = {"directory": tmp_path, "every": 0.01, **options}
        return zswarm.Keeper(yard.swarm(peer_timeout=2.0), run_id=run_id, **options)

    return start


def kept(keeper, trainer):
    until(lambda: keeper._state and keeper._state.history == trainer.history)


def train(trainer, steps):
    while trainer.opt.local_epoch < steps:
        for part in range(getattr(trainer.opt, "sync_every", 1)):
            trainer.step(batch(10 * trainer.opt.local_epoch + part, 4))


def files(folder):
    return sorted(folder.iterdir(), key=lambda path: int(path.name.split(".")[1][5:]))


@each_method
def test_a_run_outlives_its_trainers_and_a_restart_of_its_keeper(yard, keep, method):
    unbroken = yard.peer(network(0), run_id="unbroken", **method)
    train(unbroken, 6)
    keeper, evening = keep(), yard.peer(network(0), **method)
    train(evening, 3)
    kept(keeper, evening)
    yard.close()

    keeper = keep()
    assert (keeper.local_epoch, keeper.finished) == (3, False)
    (told,) = keeper.swarm.get(training.contributions_key("run")).values()
    assert training.decode_contributions(told) == evening.history
    follower = zswarm.Follower(yard.swarm(), network(1), run_id="run")
    assert follower.update() and follower.local_epoch == 3
    assert_same(follower.model, evening.model)
    morning = yard.peer(network(2), **method)
    assert morning.opt.local_epoch == 3
    train(morning, 6)
    assert morning.opt.last_round.peers == (morning.id,)
    assert_same(morning.model, unbroken.model)  # so the optimizer's state was kept too
    steps = {name: entry.steps for name, entry in morning.opt.contributions.items()}
    assert steps == {evening.swarm.name: 3, morning.swarm.name: 3}
    kept(keeper, morning)

    keeper.swarm.close()
    train(morning, 8)


@each_method
def test_a_peer_that_starts_after_the_end_is_finished_at_once(yard, keep, method):
    keeper, trainer = keep(every=3600), yard.peer(max_steps=4, **method)
    train(trainer, 1)
    kept(keeper, trainer)
    train(trainer, 4)
    trainer.swarm.close()  # it waits for the keeper, which does not wait for its next turn
    assert keeper.finished
    late = yard.peer(max_steps=4, **method)
    assert late.opt.finished and late.opt.local_epoch == 4
    assert_same(late.model, trainer.model)


def test_its_disk_and_its_traffic_are_bounded(yard, keep, tmp_path):
    trainer = yard.peer(**BATCHES)
    train(trainer, 1)
    rare, eager = keep(every=3600, directory=tmp_path / "rare"), keep(directory=tmp_path / "eager")
    kept(rare, trainer)
    for step in range(2, 6):
        train(trainer, step)
        kept(eager, trainer)
    assert rare.local_epoch == 1
    assert [path.name.split(".")[1] for path in files(tmp_path / "eager")] == ["step-4", "step-5"]


def test_it_lets_go_of_its_first_state_whose_deleted_file_would_stay_on_the_disk(yard, keep):
    keeper, trainer = keep(), yard.peer(**BATCHES)
    train(trainer, 1)
    kept(keeper, trainer)
    first = weakref.ref(keeper._state)
    train(trainer, 2)
    kept(keeper, trainer)
    until(lambda: first() is None)


def test_it_deletes_a_greater_state_only_if_it_has_itself_gone_back_from_that(yard, keep, tmp_path):
    keeper, trainer, states = keep(), yard.peer(**BATCHES), []
    for step in (1, 2, 3):
        train(trainer, step)
        kept(keeper, trainer)
        states.append(keeper._state)
    keeper.close()
    other = kept_state.KeptFiles(tmp_path, "run")  # it has not read those, or has failed to
    other.write(states[0])
    assert [path.name.split(".")[1] for path in files(tmp_path)] == ["step-1", "step-2", "step-3"]
    assert other.newest().history.step == 3
    other.write(states[0])
    assert other.newest().history.step == 1


def test_a_state_over_the_limit_is_refused_with_a_warning(yard, keep, tmp_path, caplog):
    train(yard.peer(network(width=40_000), **BATCHES), 1)
    keeper = keep(max_bytes=2**20)
    until(lambda: "limit is 1 MiB" in caplog.text)
    assert keeper.local_epoch == 0 and not list(tmp_path.iterdir())


def test_a_damaged_file_or_a_full_disk_loses_no_earlier_state(
    yard, keep, tmp_path, caplog, monkeypatch
):
    keeper, trainer, states = keep(), yard.peer(**BATCHES), {}

    def full(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in (1, 2, 3):
        if step == 3:
            monkeypatch.setattr(kept_state, "_save", full)
        train(trainer, step)
        kept(keeper, trainer)
        states[step] = values(trainer.model)
    trainer.swarm.close()
    assert "No space left on device" in caplog.text
    assert_same(zswarm.pull_weights(yard.swarm(), "run").tensors, states[3])
    yard.close()

    _, newest = files(tmp_path)
    newest.write_bytes(newest.read_bytes()[:-100])
    assert keep().local_epoch == 1
    assert "is damaged" in caplog.text
    assert_same(zswarm.pull_weights(yard.swarm(), "run").tensors, states[1])


def test_its_file_is_a_checkpoint_and_a_newer_format_is_refused(yard, keep, tmp_path, monkeypatch):
    keeper, trainer = keep(), yard.peer(**BATCHES)
    train(trainer, 2)
    kept(keeper, trainer)
    yard.close()
    resumed = yard.peer(**BATCHES)
    resumed.opt.load_state_dict(torch.load(files(tmp_path)[-1], weights_only=True))
    assert resumed.opt.local_epoch == 2
    assert_same(resumed.model, trainer.model)

    monkeypatch.setattr(kept_state, "FORMAT", 0)
    with pytest.raises(zswarm.ConfigError, match="has format 1.*upgrade zswarm"):
        keep()


def test_it_names_how_a_newcomer_differs_and_protects_the_run_as_its_trainers_did(yard, keep):
    foreign = yard.peer(run_id="foreign", **BATCHES)
    train(foreign, 9)
    checkpoint = copy.deepcopy(foreign.opt.state_dict())
    keeper, trainer = keep(), yard.peer(allow_foreign_checkpoints=False, **BATCHES)
    train(trainer, 2)
    kept(keeper, trainer)
    yard.close()

    keeper = keep()
    with pytest.raises(zswarm.SchemaMismatchError, match=r"'0.weight' is \(9, 6\) float32 here"):
        yard.peer(network(width=9), **BATCHES)
    intruder = yard.peer(**BATCHES)
    intruder.opt.load_state_dict(checkpoint)
    intruder.opt.step(batch_size=0)
    assert intruder.opt.local_epoch == keeper.local_epoch == 2
    assert_same(intruder.model, trainer.model)


def test_a_run_id_stays_inside_the_folder(yard, keep, tmp_path):
    run_id = "../../up/<b>*?"
    keeper, trainer = keep(run_id, directory=tmp_path / "a/b"), yard.peer(run_id=run_id, **BATCHES)
    train(trainer, 1)
    kept(keeper, trainer)
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert file.parent == tmp_path / "a/b"


def test_wrong_arguments_are_named_and_leave_the_swarm_free(yard, tmp_path):
    swarm = yard.swarm()
    (tmp_path / "file").touch()
    for options, message in [
        ({"directory": None}, "directory must be"),
        ({"directory": tmp_path / "file"}, "cannot be kept in"),
        ({"every": 0}, "every must be"),
        ({"max_bytes": 0.5}, "max_bytes must be"),
        ({"run_id": ""}, "run_id must be"),
    ]:
        with pytest.raises(zswarm.ConfigError, match=message):
            zswarm.Keeper(swarm, **{"run_id": "run", "directory": tmp_path, **options})
    zswarm.Keeper(swarm, run_id="run", directory=tmp_path).close()
