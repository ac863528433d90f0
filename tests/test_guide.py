"""The guides' commands and scripts, word for word, on machines made of network namespaces."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from bench.netlab import Lab
from tests.waiting import until

pytestmark = [pytest.mark.netns, pytest.mark.slow]

DOCS = Path(__file__).parent.parent / "docs"
GUIDE, VOLUNTEERS = ((DOCS / name).read_text() for name in ("guide.md", "volunteers.md"))
# The mount ends with the command, and no other process sees it.
PREAMBLE = """
mount --bind hosts /etc/hosts || exit
python() { exec "$PYTHON" "$@"; }
zswarm() { python -m zswarm "$@"; }
"""


def blocks(language, page=GUIDE):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


class Machine:
    """A host with a folder of its own, on which the name lab-a leads to the given address."""

    def __init__(self, host, folder, lab_a, page=GUIDE):
        self.host, self.folder = host, folder
        folder.mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{lab_a} lab-a\n")
        (folder / "train.py").write_text(*blocks("python", page))

    def start(self, command):
        env = {name: value for name, value in os.environ.items() if not name.startswith("ZSWARM_")}
        return self.host.popen(
            ["unshare", "--mount", "sh", "-c", PREAMBLE + command],
            cwd=self.folder,
            env={**env, "PYTHON": sys.executable, "XDG_STATE_HOME": str(self.folder / "state")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, command):
        return finish(self.start(command))[0]

    def fetch(self, url):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with self.host.entered(), opener.open(url, timeout=30) as response:
            return response.read()


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, output + errors
    return output, errors


@pytest.mark.parametrize(
    "behind_nat",
    [1, pytest.param(2, marks=pytest.mark.long)],
    ids=["one behind NAT", "everyone behind NAT"],
)
@pytest.mark.timeout(400)  # it starts many processes that import torch
def test_the_guide_leads_from_a_new_secret_to_a_trained_model(stack, tmp_path, behind_nat):
    keygen, node, doctor, train, status = blocks("sh")
    (dashboard,) = re.findall(r"`(http://\S+)`", GUIDE)
    lab = stack.enter_context(Lab())
    # Debian and Ubuntu resolve a machine's own name to this loopback address.
    lab_a = Machine(lab.host(), tmp_path / "lab-a", "127.0.1.1")
    homes = [
        Machine(lab.host(lab.nat()), tmp_path / f"home-{index}", lab_a.host.address)
        for index in range(behind_nat)
    ]
    first, second = [lab_a, *homes][-2:]

    lab_a.run(keygen)
    for home in homes:
        shutil.copy(lab_a.folder / "swarm.key", home.folder)

    meeting_point = lab_a.start(node)
    assert meeting_point.stdout.readline() == f"tcp://{lab_a.host.address}:31337\n"
    assert b"zswarm" in lab_a.fetch(dashboard)

    checks = second.run(doctor)
    assert re.search(r"ok +secret", checks) and re.search(r"warn +dial-back", checks), checks

    trainers = [second.start(train)]
    assert "cannot reach this one" in trainers[0].stderr.readline()
    peers = second.run(status)
    assert re.search(r" aux .*:31337\n", peers) and " client " in peers, peers
    trainers.append(first.start(train))
    losses = set()
    for trainer in trainers:
        output, errors = finish(trainer)
        samples, loss = re.fullmatch(r"(\d+) samples, loss (\S+)\n", output).groups()
        assert int(samples) == 102_400 and float(loss) < 0.2  # guessing gives 1
        assert "Traceback" not in errors
        losses.add(loss)
    assert len(losses) == 1
    assert ("cannot reach this one" in errors) == (first is not lab_a), errors

    rounds = json.loads(lab_a.fetch(dashboard + "status.json"))["rounds"]
    assert 3 in {one["members"] for one in rounds}  # the node reduced
    meeting_point.terminate()
    assert "Traceback" not in finish(meeting_point)[1]


@pytest.mark.timeout(600)
def test_volunteers_train_with_one_file_each_and_a_revoked_one_is_out(stack, tmp_path):
    keygen, node, invite, doctor, train, members, revoke = blocks("sh", VOLUNTEERS)
    lab = stack.enter_context(Lab())
    lab_a = Machine(lab.host(), tmp_path / "lab-a", "127.0.1.1", VOLUNTEERS)
    lab_a.run(keygen)
    meeting_point = lab_a.start(node)
    assert meeting_point.stdout.readline() == f"tcp://{lab_a.host.address}:31337\n"

    homes = {}
    for name in ("alice", "bob", "carol"):
        homes[name] = Machine(lab.host(lab.nat()), tmp_path / name, lab_a.host.address, VOLUNTEERS)
        lab_a.run(invite.replace("alice", name))
        shutil.copy(lab_a.folder / f"{name}.key", homes[name].folder)

    checks = homes["alice"].run(doctor)
    assert re.search(r"ok +secret", checks) and re.search(r"warn +dial-back", checks), checks
    alice = homes["alice"].start(train)
    until(lambda: re.search(r"alice +invited +alice/", lab_a.run(members)), 120, every=1)
    lab_a.run(revoke)
    errors = alice.communicate(timeout=120)[1]
    assert alice.returncode == 1 and re.search("AuthError: .* has revoked", errors), errors

    trainers = [homes[name].start(train.replace("alice", name)) for name in ("bob", "carol")]
    (output,) = {finish(trainer)[0] for trainer in trainers}
    samples, loss = re.fullmatch(r"(\d+) samples, loss (\S+)\n", output).groups()
    assert int(samples) == 102_400 and float(loss) < 0.2

    meeting_point.terminate()
    finish(meeting_point)
    assert lab_a.start(node).stdout.readline()
    again = homes["alice"].start(doctor)
    assert "has revoked" in again.communicate(timeout=120)[0] and again.returncode == 4
