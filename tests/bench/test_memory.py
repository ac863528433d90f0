import subprocess
import sys

import psutil
import pytest

from bench.memory import MemoryMeter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the meter reads /proc")

SIZE = 40_000_000
SEGMENT = f"fd = os.memfd_create('test'); os.posix_fallocate(fd, 0, {SIZE})"


@pytest.mark.parametrize(
    "use",
    [
        f"kept = b'x' * {SIZE}",
        f"len(b'x' * {SIZE})",
        SEGMENT,
        f"{SEGMENT}; mapped = mmap.mmap(fd, {SIZE}); mapped.find(b'x')",
    ],
    ids=["kept", "freed again", "held by a descriptor", "mapped"],
)
def test_memory_is_counted_once_however_it_is_held(use):
    script = f"import mmap, os; input('\\n'); {use}; input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-IS", "-c", script], **pipes) as child:
        child.stdout.readline()
        meter = MemoryMeter(psutil.Process(child.pid))
        child.stdin.write(b"\n")
        child.stdout.readline()
        extra = meter.extra()
        child.stdin.write(b"\n")
    assert extra == pytest.approx(SIZE, rel=0.1)
