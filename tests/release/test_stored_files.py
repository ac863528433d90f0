"""Files that the release wrote still load, and training goes on from them as it did then."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zswarm
from bench.processes import call_all
from tests.release import runs

FILES = Path(__file__).with_name("files")
NEXT_STEPS = json.loads((FILES / "next-steps.json").read_text())


def assert_holds(found, stored, where="the state"):
    """All of `stored` is in `found`, which may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in found, f"{where} lacks {key!r}"
            assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(stored, list | tuple):
        assert len(found) == len(stored), where
        for index, value in enumerate(stored):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(stored, torch.Tensor):
        assert found.dtype == stored.dtype and torch.equal(found, stored), where
    else:
        assert found == stored, where


@pytest.mark.parametrize("method", runs.METHODS)
@pytest.mark.parametrize(
    "variant", ["", "-saved-again", pytest.param("-fsdp", marks=pytest.mark.fsdp2)]
)
def test_a_checkpoint_loads_whole_and_resumes(launcher, stack, tmp_path, method, variant):
    sharded = variant == "-fsdp"
    path = f"{FILES}/{method}{variant}{'-{rank}' * sharded}.pt"
    rendezvous = tmp_path / "rendezvous" if sharded else None
    ranks = runs.start(launcher, stack, method, seed=7, rendezvous=rendezvous)
    call_all(ranks, "load", path=path)

    call_all(ranks, "save", path=f"{tmp_path}/{{rank}}.pt")
    for rank in range(len(ranks)):
        stored = torch.load(path.format(rank=rank), weights_only=True)
        del stored["zswarm"]["fingerprint"]  # a load sets it anew
        if torch.__version__ < "2.8":  # a private flag that older schedulers do not have
            del stored["zswarm"]["scheduler"]["state"]["_is_initial"]
        assert_holds(torch.load(tmp_path / f"{rank}.pt", weights_only=True), stored)
    # The head would change if the weights were taken for the script's own.
    assert set(call_all(ranks, "head_after_an_empty_step")) == {stored["zswarm"]["history"]["head"]}

    expected = NEXT_STEPS[f"{method}-fsdp" if sharded else method]
    for rank, seen in enumerate(call_all(ranks, "train_on")):
        for now, then in zip(seen, expected[f"rank {rank}"], strict=True):
            assert now == {key: pytest.approx(value, abs=1e-5) for key, value in then.items()}
    for named, total in call_all(ranks, "samples"):  # the stored samples are unattributed
        assert 0 < named == total - stored["zswarm"]["history"]["samples"]


def test_a_key_file_admits_those_who_hold_it_and_nobody_else():
    key = FILES / "swarm.key"
    with zswarm.Swarm(secret=key) as founder:
        with zswarm.Swarm(founder.address, secret=key.read_text()) as holder:
            assert [peer.peer_id for peer in holder.peers()] == [founder.peer_id]
        status = [sys.executable, "-m", "zswarm", "status", f"--peers={founder.address}"]
        subprocess.run([*status, f"--secret-file={key}"], check=True, timeout=60)
        with pytest.raises(zswarm.AuthError):
            zswarm.Swarm(founder.address, secret="k" * 64)
