"""Writes files/: the checkpoints, the key file and the interface of the release.

It must be run on commit cd2cee8, the release, and never on later code, whose faults it would then
record as promises. From the root of this repository:

    git worktree add ../released cd2cee8
    cp -r tests/release ../released/tests/
    (cd ../released && python -m tests.release.record "$OLDPWD/tests/release/files")
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.processes import Launcher, call_all
from tests.release import runs
from tests.release.interface import SECTIONS


def write_lines(path, sections):
    """JSON with one entry on each line, which is easy to search."""
    blocks = [
        f' "{name}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        + "\n }"
        for name, entries in sections.items()
    ]
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def record_checkpoints(launcher, stack, folder):
    """The values to expect are those of a run that saves and goes on, without any load."""
    scratch, expected = stack.enter_context(tempfile.TemporaryDirectory()), {}
    for method in runs.METHODS:
        for name, rendezvous in [(method, None), (f"{method}-fsdp", f"{scratch}/{method}")]:
            ranks = runs.start(launcher, stack, method, seed=0, rendezvous=rendezvous)
            call_all(ranks, "train_until_the_save")
            call_all(ranks, "save", path=f"{folder}/{name}{'-{rank}' * bool(rendezvous)}.pt")
            seen = call_all(ranks, "train_on")
            expected[name] = {f"rank {rank}": values for rank, values in enumerate(seen)}
        # Only a checkpoint that is saved between a load and the next step() has a fingerprint.
        ranks = runs.start(launcher, stack, method, seed=1)
        call_all(ranks, "load", path=f"{folder}/{method}.pt")
        call_all(ranks, "save", path=f"{folder}/{method}-saved-again.pt")
    write_lines(folder / "next-steps.json", expected)


def main(folder):
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(contextlib.closing(Launcher()))
        record_checkpoints(launcher, stack, folder)
        interface = launcher.spawn("tests.release.interface:Interface")
        sections = {name: dict(sorted(interface.call(name).items())) for name in SECTIONS}
        write_lines(folder / "interface.json", sections)
    (folder / "swarm.key").unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "zswarm", "keygen", folder / "swarm.key"], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
