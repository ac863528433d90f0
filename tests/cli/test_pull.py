import json
import os
import signal

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.cli.kit import running
from tests.export.test_follower import Odd
from tests.optim.kit import assert_same, network
from tests.waiting import until
from zswarm import Follower, Keeper, Swarm

BATCHES = {"target_batch_size": 4}


@pytest.fixture
def pull(cli, tmp_path):
    def run(address, *flags, run_id="run", output=tmp_path / "model.safetensors"):
        return cli("pull", run_id, "-o", output, "--peers", address, *flags)

    return run


def test_the_file_has_the_models_names_ties_and_buffers(yard, pull, tmp_path):
    model = Odd(1.0)
    del model.phase  # older releases of safetensors have no complex numbers
    model.phase = torch.ones(1)
    trainer = yard.peer(model, **BATCHES)
    trainer.train_to(2)
    result = pull(trainer.swarm.address)
    assert result.exit_code == 0 and "Wrote step 2, to" in result.output
    assert "lacks 1 entries of the model, such as '_extra_state'" in result.output
    (file,) = tmp_path.iterdir()
    found, expected = load_file(file), model.state_dict()
    del expected["_extra_state"]
    assert torch.equal(*(state.pop("narrow").view(torch.uint8) for state in (found, expected)))
    assert_same(found, expected)
    with safe_open(file, "pt") as opened:
        assert opened.metadata()["zswarm.step"] == "2"
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_each_failure_has_its_exit_code_and_leaves_the_earlier_file(
    yard, pull, tmp_path, monkeypatch
):
    address = yard.peer(**BATCHES).swarm.address
    with Swarm() as gone:
        nobody = gone.address
    (file := tmp_path / "model.safetensors").write_bytes(b"earlier")

    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full)
    for result, code, message in [
        (pull(address), 1, "No space left on device"),
        (pull(address, "--timeout", 0.1, run_id="rnu"), 1, "NoDonorError: no other peer has"),
        (pull(address, run_id="a\x1bb"), 2, r"run_id must be 1 to 128 printable"),
        (pull(address, output=tmp_path), 2, "must name a file"),
        (pull(address, output=tmp_path / "no/file"), 2, "is missing"),
        (pull(address, "--timeout", "nan"), 2, "must be above 0"),
        (pull(nobody, "--join-timeout", 0.2), 3, "no initial peer answered"),
    ]:
        assert (result.exit_code, message in result.output) == (code, True), result.output
    assert os.listdir(tmp_path) == [file.name] and file.read_bytes() == b"earlier"


def test_status_finds_no_fault_with_a_follower_or_a_keeper(yard, cli, tmp_path):
    trainer = yard.peer(**BATCHES)
    trainer.train_to(1)
    keeper = Keeper(yard.swarm(), run_id="run", directory=tmp_path)
    Follower(yard.swarm(), network(), run_id="run").update()
    until(lambda: keeper.local_epoch and len(trainer.swarm.get("zswarm/run/run")) == 3)
    overview = json.loads(cli("status", "--peers", trainer.swarm.address, "--json").output)
    assert len(overview["runs"]) == 1 and overview["findings"] == []


def test_keep_needs_dir(cli):
    result = cli("node", "--keep", "run")
    assert result.exit_code == 2 and "--keep needs --dir" in result.output


@pytest.mark.slow
def test_a_node_keeps_a_run_through_its_own_freeze_and_death(yard, pull, tmp_path):
    command = "node", "--keep", "run", "--keep", "other", "--dir", str(tmp_path / "kept")
    with running(*command) as node:
        address, _, line = (node.stdout.readline().strip() for _ in range(3))
        assert line == "Keeping 'run', of which there is no state yet."
        with Swarm(address) as swarm:
            trainer = yard.peer(network(norm=True), swarm=swarm, max_steps=5, timeout=3, **BATCHES)
            trainer.train_to(1)
            until(lambda: trainer.run.others)  # the keeper has a state, and says so
            node.send_signal(signal.SIGSTOP)
            trainer.train_to(4)
            node.send_signal(signal.SIGCONT)
            trainer.train_to(5)
    with running(*command) as node:
        address, _, line = (node.stdout.readline().strip() for _ in range(3))
        assert line == "Keeping 'run' from step 5, where it has ended."
        assert "Wrote step 5, the run's last" in pull(address).output
        assert_same(load_file(tmp_path / "model.safetensors"), trainer.model)
        with Swarm(address) as swarm:
            assert yard.peer(network(1, norm=True), swarm=swarm, **BATCHES).opt.finished
        node.send_signal(signal.SIGTERM)
        assert node.communicate()[1] == "" and node.returncode == 0
