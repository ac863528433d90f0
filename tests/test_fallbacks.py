"""Rounds and state transfer work without the facilities that only Linux has.

Each case takes them away in a new process, before zswarm is imported. That exercises our fallbacks,
and says nothing of how another kernel or another build of ZeroMQ behaves.
"""

import json
import subprocess
import sys

import pytest

NO_PROC = """
def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith("/proc/"):
        raise FileNotFoundError(errno.ENOENT, "no /proc")

sys.addaudithook(hide_proc)
os.readlink = refusing(errno.ENOENT)
"""
NO_LINUX = """
sys.platform = "elsewhere"
sys.modules["fcntl"] = sys.modules["resource"] = None
ctypes.CDLL = ctypes.PyDLL = refusing(errno.ENOENT)
selectors.DefaultSelector = selectors.SelectSelector
remove(os, "memfd_create|MFD_.*|O_PATH|O_CLOEXEC|p(read|write)v?|fchmod|fork|register_at_fork")
remove(os, "sched_.*|posix_.*|eventfd|pipe2|gete?uid|killpg")
remove(mmap, "MADV_.*|MAP_.*|PROT_.*")
remove(select, "epoll|poll|E?POLL.*")
remove(signal, "SIG(?!INT|TERM|_).*|pthread_.*|setitimer|alarm")
remove(socket, "SOCK_NONBLOCK|SOCK_CLOEXEC|MSG_DONTWAIT|TCP_(?!NODELAY).*")
"""
# As under a sandbox's filter of system calls: Python has the functions, and the kernel refuses.
CALLS_REFUSED = """
os.memfd_create = refusing(errno.ENOSYS)

class Unadvisable(mmap.mmap):
    madvise = refusing(errno.EINVAL)

mmap.mmap = Unadvisable
"""
PROGRAM = """
import ctypes, errno, json, mmap, os, re, select, selectors, signal, socket, sys
import psutil, torch, zmq  # these have builds of their own for each system

torch.optim.SGD([torch.zeros(1)]).step()  # finishes torch's imports

def remove(module, pattern):
    for name in dir(module):
        if re.fullmatch(pattern, name):
            delattr(module, name)

def refusing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))
    return call

exec(sys.argv[1])

from pathlib import Path
import zswarm
from zswarm.cli import main
from zswarm.testing import local_swarm

main(["keygen", "swarm.key"], standalone_mode=False)
with local_swarm(3, clients=[1], secret=Path("swarm.key")) as swarms:
    base = torch.arange(2.0**21) % 1024
    tensors = [base.clone(), base + 2, torch.zeros_like(base)]
    pair = [zswarm.Averager(s, [t], prefix="p") for s, t in zip(swarms[:2], tensors)]
    for _ in range(2):  # the first round finds out whether memory can be shared
        for pending in [averager.step(wait=False, timeout=60) for averager in pair]:
            pending.result()
    assert torch.equal(tensors[0], base + 1) and torch.equal(tensors[1], base + 1)
    shared = sum(swarm.stats()["shared_bytes_sent"] for swarm in swarms)

    zswarm.Averager(swarms[2], tensors[2:], prefix="p").load_state_from_peers(timeout=60)
    assert torch.equal(tensors[2], base + 1)

    model = torch.nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    opt = zswarm.Optimizer(swarms[0], opt, model=model, run_id="run", target_batch_size=1)
    while opt.local_epoch < 2:
        model(torch.ones(2)).sum().backward()
        opt.step(batch_size=1)
print(json.dumps({"shared": shared > 0}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every test takes the fallbacks")
@pytest.mark.parametrize(
    ("removal", "shared"),
    [("", True), (NO_PROC, False), (CALLS_REFUSED, False), (NO_PROC + NO_LINUX, False)],
    ids=["nothing", "/proc", "memfd and madvise", "all of Linux"],
)
def test_a_round_a_state_transfer_and_training_do_without(removal, shared, tmp_path):
    command = [sys.executable, "-c", PROGRAM, removal]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout.splitlines()[-1]) == {"shared": shared}
