"""Every trainer is behind a NAT router of its own, and only a helper has a public address."""

import subprocess
import sys

import pytest

import zswarm
from bench.netlab import Lab
from tests.optim import kit

pytestmark = pytest.mark.netns


def test_trainers_behind_nat_and_a_late_joiner_train_through_one_public_node(stack, tmp_path):
    key, program = tmp_path / "swarm.key", [sys.executable, "-m", "zswarm"]
    subprocess.run([*program, "keygen", key], check=True, capture_output=True)
    lab = stack.enter_context(Lab())
    flags = ["--listen", ":31337", "--secret-file", str(key), "--aux", "run"]
    public = lab.host()
    node = public.popen([*program, "node", *flags], stdout=subprocess.PIPE, text=True)
    homes = [lab.host(lab.nat()) for _ in range(3)]
    assert stack.enter_context(node.stdout).readline().startswith("tcp://")

    def join(home):
        """Nobody says that it is a client: it has to find that out."""
        with home.entered():
            return zswarm.Swarm(f"{public.address}:31337", secret=key)

    def trainer(swarm, seed):
        options = {"target_batch_size": 32, "batch_size_per_step": 16, "patience": kit.LOCKSTEP}
        return kit.Yard().peer(kit.network(seed), kit.adam, swarm, **options)

    swarms = kit.together(*(lambda home=home: join(home) for home in homes))
    for swarm in swarms:
        stack.enter_context(swarm)
        assert swarm.client_mode
    early = [trainer(swarms[seed], seed) for seed in range(2)]
    kit.acquainted(*early)
    held_out = kit.batch(0, 512)
    before = kit.loss_of(early[0].model, held_out)
    for _ in range(15):
        kit.lockstep(early)

    late = trainer(swarms[2], 2)
    assert late.opt.local_epoch == 15
    kit.assert_same(early[0].model, late.model)
    peers = [*early, late]
    kit.acquainted(*peers)
    for _ in range(15):
        kit.lockstep(peers)

    last = late.opt.last_round
    assert late.opt.local_epoch == 30
    assert {peer: last.weights[peer] for peer in last.contributors} == {p.id: 16 for p in peers}
    assert len(last.peers) == 4
    kit.assert_same(*(peer.model for peer in peers))
    assert kit.loss_of(late.model, held_out) < 0.7 * before
