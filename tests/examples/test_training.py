"""Each training example, on two peers, with a tiny model and made-up images."""

import contextlib
import csv
import gzip
import json
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import zswarm
from bench.processes import Launcher, close_all
from tests.optim.kit import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers need Linux")


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher(imports=["tests.examples.script"])) as made:
        yield made


@pytest.fixture
def spawn(launcher):
    workers = []

    def start(**environment):
        workers.append(launcher.spawn("tests.examples.script:Script", **environment))
        return workers[-1]

    yield start
    close_all(workers)


@pytest.fixture
def node():
    with zswarm.Swarm(role="node") as swarm:
        yield swarm


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Fashion-MNIST's files, in which the label is the place of a bright stripe."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for part, count in (("train", 1024), ("t10k", 100)):
        labels = random.integers(10, size=count, dtype=np.uint8)
        pixels = random.integers(96, 160, size=(count, 28, 28), dtype=np.uint8)
        pixels[np.arange(count), 2 * labels] = 255
        for name, header, values in (("images-idx3", 16, pixels), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + values.tobytes(), 1)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def language_model(launcher, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("model"))
    worker = launcher.spawn("tests.examples.script:Script")
    worker.call("save_tiny_language_model", folder=folder)
    close_all([worker])
    return folder


@pytest.fixture
def pair(spawn, node, tmp_path):
    """Runs an example on two peers, and returns their folders and what their first ranks said."""

    def run(name, *arguments, sites=(({},), ({},))):
        folders, workers = [tmp_path / "a", tmp_path / "b"], []
        for folder, ranks in zip(folders, sites, strict=True):
            flags = ["--peers", node.address, "--min-peers", 2, "--output", folder, *arguments]
            workers.append([spawn(**environment) for environment in ranks])
            for worker in workers[-1]:
                worker.begin("run", name=name, arguments=flags)
        said = [[worker.finish(120) for worker in ranks] for ranks in workers]
        return folders, [ranks[0] for ranks in said]

    return run


def losses(output):
    return map(float, re.search(r"held-out loss (\S+) before, (\S+) after", output).groups())


def test_a_grad_scaler_autocast_and_a_scheduler_train_one_model(pair, images):
    folders, said = pair("train_amp.py", "--data", images, "--steps", 30)
    assert_same(*(torch.load(folder / "model.pt") for folder in folders))
    assert float(re.search(r"step 30: test accuracy (\S+)%", said[0])[1]) > 80


def test_lightning_trains_one_model(pair, images):
    folders, said = pair("train_lightning.py", "--data", images, "--epochs", 4)
    assert all("4096 samples of 1024" in output for output in said)
    assert_same(*(torch.load(*folder.glob("step-*.ckpt"))["state_dict"] for folder in folders))
    with next(folders[0].rglob("metrics.csv")).open() as file:
        rows = [row for row in csv.DictReader(file) if row["loss"]]
    assert 16 < int(rows[-1]["step"]) <= 32
    assert float(rows[-1]["loss"]) < 1.5  # guessing gives 2.3


def test_the_trainer_trains_one_model(pair, language_model):
    folders, _ = pair("train_trainer.py", "--model", language_model, "--steps", 10)
    assert_same(*(load_file(folder / "checkpoint-10/model.safetensors") for folder in folders))
    state = json.loads((folders[0] / "checkpoint-10/trainer_state.json").read_text())
    logged = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    assert logged == pytest.approx([5.9, 5.9], abs=0.15)  # guessing among 384 tokens


def test_lora_moves_only_the_adapters(pair, language_model):
    folders, said = pair("train_lora.py", "--model", language_model, "--steps", 10)
    assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in folders))
    before, after = losses(said[0])
    assert after < before
    sizes = re.search(r"sent (\S+) bytes; the model has (\S+)", said[0].replace(",", ""))
    assert 0 < int(sizes[1]) < int(sizes[2]) / 10


def test_a_site_of_two_ranks_and_a_single_process_train_one_diffusion_model(pair, images):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [{**torchrun, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    arguments = "--data", images, "--steps", 4
    folders, said = pair("finetune_diffusion.py", *arguments, sites=(ranks, ({},)))
    assert_same(*(torch.load(folder / "model.pt") for folder in folders))
    before, after = losses(said[0])
    assert after < before


def test_a_late_joiner_ends_a_fine_tune_with_the_same_model(spawn, node, language_model):
    name, workers = "finetune_distilgpt2.py", [spawn() for _ in range(3)]
    for peer, worker in zip(("first", "second", "late"), workers, strict=True):
        arguments = peer, node.address, language_model, 8
        worker.begin("call", name=name, function="run_peer", arguments=arguments)
    seen = [worker.finish(120)[0] for worker in workers]
    assert seen[2]["joined"] >= 2
    _, said = workers[0].call("call", name=name, function="judge", arguments=seen)
    assert "All three hold the same weights" in said


@pytest.mark.slow
@pytest.mark.long
def test_the_fashion_mnist_comparison_runs_and_plots(pytestconfig, images, tmp_path):
    command = [sys.executable, pytestconfig.rootpath / "examples/fashion_mnist.py"]
    command += ["--data", images, "--samples", "150000", "--seeds", "1", "--only", "DiLoCo, int4"]
    done = subprocess.run([*command, "--plot", tmp_path / "a.png"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    accuracies = [float(found) for found in re.findall(r"(\S+)%", done.stdout)]
    assert len(accuracies) == 2 and min(accuracies) > 90
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
