"""The folder of checkpoints, with files that hold a few bytes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from zswarm.errors import ConfigError
from zswarm.optim.state.checkpoint_folder import ABANDONED_AFTER, CheckpointFolder, Version
from zswarm.wire.training import History


def at(step, samples=None):
    return History(f"{step:x}".ljust(32, "e"), step, step, samples or 10 * step)


def put(folder, step, data=None, shard=(0, 1)):
    return folder.write(at(step), lambda file: file.write(data or b"step %d" % step), shard)


def steps(folder):
    return [stored.version.step for stored in folder.files()]


def read(folder, step):
    with folder.open(Version.of(at(step))) as file:
        return file and file.read()


def test_the_newest_is_the_history_that_would_win_in_the_run(tmp_path):
    folder = CheckpointFolder(tmp_path / "made" / "here", "run")
    for history in (at(9), at(100), at(20, samples=5000), at(10)):
        folder.write(history, lambda file: file.write(b"x"))
    assert steps(folder) == [20, 100, 10, 9]


def test_pruning_keeps_the_newest_versions_once_each_and_no_other_file_is_touched(tmp_path):
    folder, other = CheckpointFolder(tmp_path, "run"), CheckpointFolder(tmp_path, "RUN")
    (tmp_path / "notes.pt").write_text("mine")
    put(other, 1)
    for step in range(1, 7):
        put(folder, step)
    put(folder, 6, b"as another peer has it")
    folder.prune(spare=[Version.of(at(2))])
    assert steps(folder) == [6, 5, 4, 2]
    assert steps(other) == [1]
    assert len(os.listdir(tmp_path)) == 6


def test_sets_that_lack_a_shard_never_displace_a_complete_one(tmp_path):
    folder = CheckpointFolder(tmp_path, "run")
    put(folder, 1, shard=(1, 2))
    for step in range(1, 9):
        put(folder, step, shard=(0, 2))
        folder.prune()
    assert steps(folder) == [8, 7, 6, 1, 1]
    assert folder.complete_versions() == [Version.of(at(1))]


@pytest.mark.parametrize("damaged", [b"step 3", b"step", b""])
def test_a_damaged_file_is_reported_and_set_aside(tmp_path, caplog, damaged):
    folder = CheckpointFolder(tmp_path, "run")
    put(folder, 1)
    path = put(folder, 2).path
    path.write_bytes(damaged)
    assert (read(folder, 2), read(folder, 1)) == (None, b"step 1")
    assert f"{path} is damaged" in caplog.text
    assert steps(folder) == [1]
    assert path.with_suffix(".pt.damaged").read_bytes() == damaged


def test_a_kill_during_a_write_is_reported_and_leaves_the_earlier_files(tmp_path, caplog):
    put(CheckpointFolder(tmp_path, "run"), 1)
    script = (
        "import os, sys\n"
        "from zswarm.optim.state.checkpoint_folder import CheckpointFolder, History\n"
        "def save(file): file.write(b'half'); file.flush(); os.kill(os.getpid(), 9)\n"
        "CheckpointFolder(sys.argv[1], 'run').write(History('a' * 32, 2, 2, 20), save)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 2
    folder = CheckpointFolder(tmp_path, "run")
    assert "ended while it wrote a checkpoint" in caplog.text
    assert len(os.listdir(tmp_path)) == 1
    assert read(folder, 1) == b"step 1"


def test_another_machines_partial_file_is_removed_only_once_it_is_abandoned(tmp_path):
    folder = CheckpointFolder(tmp_path, "run")
    stem = put(folder, 1).path.name.partition(".")[0]
    partial = tmp_path / f"{stem}.00000000-999999999-00000000.partial"
    partial.write_bytes(b"half")
    put(folder, 2)
    long_ago = partial.stat().st_mtime - ABANDONED_AFTER - 1
    os.utime(partial, (long_ago, long_ago))
    put(folder, 3)
    assert not partial.exists()


def test_writers_that_share_a_folder_leave_its_newest_versions_whole(tmp_path, caplog):
    def write_all(writer):
        folder = CheckpointFolder(tmp_path, "run")
        for step in range(1, 31):
            put(folder, step, b"%d by %d" % (step, writer))
            folder.prune()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_all, range(4)))
    folder = CheckpointFolder(tmp_path, "run")
    assert steps(folder) == [30, 29, 28]
    assert read(folder, 30).startswith(b"30 by ")
    assert not caplog.records


@pytest.mark.parametrize("run_id", ["../../up", "a/b\\c:*?", "-rf", "модель", "x" * 128])
def test_any_run_id_gives_a_plain_name_inside_the_folder(tmp_path, run_id):
    folder = CheckpointFolder(tmp_path, run_id)
    assert os.listdir(tmp_path) == [] and put(folder, 1).path.name.isascii()
    assert len(os.listdir(tmp_path)) == 1 and steps(folder) == [1]


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(ConfigError, match="cannot be kept in .*taken"):
        CheckpointFolder(tmp_path / "taken", "run")
