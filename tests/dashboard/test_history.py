"""What is remembered of runs: first the rules, on made-up records, and then real nodes."""

import json
import shutil
import signal
import sys

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import zswarm
from bench.processes import call_all
from tests.cli.kit import publish, training_record
from tests.waiting import until
from zswarm.dashboard.history import archive
from zswarm.dashboard.history.curves import LOSS_POINTS
from zswarm.dashboard.history.swarm_history import SwarmHistory
from zswarm.dashboard.history.tensorboard import TensorBoardWriter
from zswarm.dashboard.parse import read_training
from zswarm.dashboard.recorder import Recorder
from zswarm.net.identity import Identity
from zswarm.wire.training import Contribution, History

A, B = Identity().peer_id, Identity().peer_id


class Timeline:
    def __init__(self):
        self.history, self.now, self.tables = SwarmHistory(), 1000.0, []

    def see(self, *records, gone=(), after=3.0):
        """Returns the run that would be shown."""
        self.now += after
        records = read_training((record, 0.0) for record in records)
        self.history.update(records, {A, B} - set(gone), lambda run_id: self.tables, self.now)
        return self.history.export(self.now).runs[0]


def at(step, peer=A, first=0, loss=None, age=0, **fields):
    """The record of a trainer whose loss is the step, unless one is given."""
    points = [[n, n if loss is None else loss] for n in range(first, step + 1)]
    fields = {"origin": "one", "total_samples": 10 * step, "ttl": age, **fields}
    return training_record(peer, step=step, history=points, **fields)


def losses(run):
    return [loss for _, loss in run.reported["loss"].curve.series()]


def test_a_curve_is_the_mean_of_its_peers_and_stays_bounded():
    time = Timeline()
    assert losses(time.see(at(2, loss=4), at(1, B, loss=2))) == [3, 3, 4]
    assert losses(time.see(at(3, first=1, loss=4))) == [3, 3, 4, 4]
    for start in range(0, 10_000, 50):
        curve = time.see(at(start + 59, first=start)).reported["loss"].curve.series()
        assert len(curve) <= LOSS_POINTS
    assert curve[0][0] < 100 and curve[-1] == (10_009, 10_009)
    assert all(abs(step - loss) < 100 for step, loss in curve)


def test_a_run_that_resumes_from_an_earlier_checkpoint_loses_what_came_after_it():
    time, last = Timeline(), at(9, closed=True)
    table = History("0" * 32, 9, 9, 90, origin="one", contributions=(Contribution("a", 90, 9),))
    time.tables = [(table, 0.0)]
    assert time.see(last).contributions == table
    time.tables = [(table, 20.0)]
    run = time.see(last | {"ttl": 20}, at(4, B, first=3, loss=0), after=20)
    assert (run.life, run.step, losses(run)) == ("training", 4, [0, 1, 2, 0, 0])
    assert run.contributions is None


def test_a_laggard_that_outlives_the_others_takes_nothing_back():
    time = Timeline()
    time.see(at(9, finished=True, closed=True), at(4, B, since_batch=5))
    for gone in (), (B,):
        run = time.see(at(4, B, since_batch=300), gone=gone, after=130)
        assert (run.life, run.step, len(losses(run))) == ("finished", 9, 10)


def test_a_trainer_that_only_looks_in_does_not_replace_an_ended_run():
    time, newcomer = Timeline(), at(0, B, origin="", has_batches=False, has_advanced=False)
    time.see(at(9, finished=True, closed=True))
    assert time.see(newcomer, after=500).life == "waiting"
    assert time.see(newcomer | {"closed": True}).life == "finished"


def test_a_watcher_that_was_away_does_not_take_silence_for_an_end():
    time = Timeline()
    time.history.plan_look(time.now, time.now + 4, 0)
    time.see(at(9))
    run = time.see(after=60)
    assert run.life == "training" and time.history.is_stale(run, time.now)
    time.history.plan_look(time.now, time.now + 100, 15)
    assert time.see(after=14).life == "training"
    assert time.see(after=2).life == "abandoned"


def test_nor_does_one_that_restarts_at_once():
    before, after = Timeline(), Timeline()
    before.see(at(9), after=0)
    after.history.adopt(before.history.export(before.now))
    after.history.plan_look(after.now, after.now + 100, 15)
    assert after.see(after=1).life == "training"
    assert not after.history.is_stale(after.see(at(12), after=1), after.now)
    assert after.see(at(12), gone=[A], after=1).life == "abandoned"


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_nodes_the_later_tells_how_a_run_ended_and_the_earlier_how_it_began(order):
    early, late, observer = Timeline(), Timeline(), Timeline()
    early.see(at(4), gone=[A])
    late.see(at(9, first=3, finished=True, closed=True), after=60)
    for node in (early, late)[::order]:
        observer.history.adopt(node.history.export(node.now))
    run = observer.see(after=100)
    assert (run.life, run.step, losses(run)) == ("finished", 9, list(range(10)))


def test_a_history_is_bounded():
    time = Timeline()
    for n in range(3 * archive.MAX_RUNS):
        names = {f"{n}-{k}": 1.0 for k in range(40)}
        time.see(at(1, run_id=f"run-{n}", metrics=names), at(1, B, run_id=f"run-{n}"))
    past = archive.decode(archive.encode(time.history.export(time.now)))
    assert (len(past.runs), past.runs[0].id) == (archive.MAX_RUNS, f"run-{n}")
    assert len(past.runs[0].reported) == archive.MAX_NAMES and len(past.events) == 40


def scalars(folder):
    """By tag, in the order in which they were written."""
    found = {}
    for path in sorted(folder.iterdir()):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.tensor.float_val[0]))
    return found


def test_tensorboard_gets_settled_points_once_and_again_after_the_run_goes_back(tmp_path):
    time, writer = Timeline(), TensorBoardWriter(tmp_path, [])
    for step in 2, 4, 6:
        writer.write([time.see(at(step, run_id="../run"))])
    (folder,) = tmp_path.iterdir()
    assert scalars(folder) == {"loss": [(0, 0), (1, 1)]}
    writer.write([time.see(at(6, run_id="../run"))], everything=True)
    writer.write([time.see(at(3, B, first=2, loss=9, run_id="../run"))], everything=True)
    assert scalars(folder)["loss"] == [*((n, n) for n in range(7)), (2, 9), (3, 9)]


def test_tensorboard_waits_for_the_other_trainers_of_a_run_that_it_has_just_seen(tmp_path):
    time, writer = Timeline(), TensorBoardWriter(tmp_path, [])
    writer.write([time.see(at(2, loss=4), after=1)])
    for everything in False, False, True:
        writer.write([time.see(at(2, loss=4), at(2, B, loss=2), after=1)], everything)
    (folder,) = tmp_path.iterdir()
    assert scalars(folder) == {"loss": [(0, 3), (1, 3), (2, 3)]}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_node_keeps_curves_events_and_contributions_across_restarts(
    watched, visit, cli, tmp_path
):
    swarm = watched(["--dir", tmp_path / "d", "--tensorboard", tmp_path / "tb"], peer_timeout=10.0)
    options = {"habits": {"reports": {"lr": 0.25}}, "max_steps": 10**6, "target_batch_size": 24}
    trainers = swarm.train("a", "b", "victim", **options)
    trainers.pop().kill()
    swarm.finding("lost")
    swarm.wait(lambda status: status["runs"][0]["step"] > 70)  # more than a record holds
    assert swarm.stop_node() == ""
    swarm.start_node_again()
    swarm.wait(lambda status: status["runs"][0]["peers"] == 2)
    call_all(trainers, "close")
    ended = swarm.wait(lambda s: len(s["peers"]) == 1 and s["runs"][0]["life"] == "abandoned")
    run = ended["runs"][0]
    assert run["contributions"]["total_samples"] == run["total_samples"]

    def saved():
        return archive.decode((tmp_path / "d" / "history.json").read_bytes()).runs[0]

    until(lambda: (saved().life, saved().step) == ("abandoned", run["step"]), every=0.1)
    (folder,) = (tmp_path / "tb").iterdir()
    until(lambda: scalars(folder).get("lr", [])[-1:] == [(run["curve"][-1][0], 0.25)], every=0.1)
    swarm.stop_node(signal.SIGKILL)
    swarm.start_node_again()

    printed = json.loads(cli("status", "--peers", swarm.address, "--json").output)
    for status in swarm.status(), printed:
        for part in "life", "step", "curve", "metrics", "contributions":
            assert status["runs"][0][part] == run[part]
        assert sum(event["text"].startswith("victim is gone") for event in status["events"]) == 1
        assert sum("was abandoned" in event["text"] for event in status["events"]) == 1
    with visit(swarm.url) as page:
        assert page.locator("#summary").text_content().startswith("Its last trainer left")
        assert page.locator("#contributions tr").count() == 3
    swarm.stop_node()
    # The history merges a long curve, and takes in reports that come too late for TensorBoard.
    written = scalars(folder)
    for points in written.values():
        steps = [step for step, _ in points]
        assert steps == sorted(set(steps)) and len(steps) > 0.8 * len(run["curve"])
        assert (steps[0], steps[-1]) == (0, run["curve"][-1][0])
    assert written["loss"][-1][1] == pytest.approx(run["curve"][-1][1])
    assert {value for _, value in written["lr"]} == {0.25}
    assert run["curve"][0][0] == 0


@pytest.mark.parametrize("text", ["", '{"format": 1, "written_at": 1, "runs": [{', "[1]", "\0\xff"])
def test_a_damaged_file_is_set_aside(text, tmp_path, caplog):
    (tmp_path / "history.json").write_text(text)
    Recorder(str(tmp_path))
    assert "is damaged" in caplog.text
    assert (tmp_path / "history.json.damaged").read_text() == text


def test_a_file_of_a_later_release_and_unusable_folders_are_refused(cli, tmp_path, monkeypatch):
    (path := tmp_path / "history.json").write_text(text := '{"format": 2, "runs": 5}')
    for flags, error in (
        (["--dir", tmp_path], "is of a later zswarm: it has format 2"),
        (["--dir", path], "the history cannot be kept in"),
        (["--tensorboard", path], "TensorBoard's files cannot be kept in"),
    ):
        result = cli("node", *flags)
        assert result.exit_code == 2 and error in result.output
    assert path.read_text() == text
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    assert "pip install 'zswarm[tensorboard]'" in cli("node", "--tensorboard", tmp_path).output


def test_a_write_that_fails_is_reported_once_and_tried_again(tmp_path, caplog):
    recorder = Recorder(str(folder := tmp_path / "d"))
    with zswarm.Swarm() as swarm, recorder.watching(swarm):
        shutil.rmtree(folder)
        publish(swarm)
        until(lambda: "cannot write the history" in caplog.text)
        folder.mkdir()
        until((folder / "history.json").exists)
    assert caplog.text.count("cannot write") == 1
