import gc
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.averaging import (
    LARGE,
    PATIENCE,
    Member,
    assert_averaged,
    muted,
    outcomes,
    reserved_port,
    step_all,
)
from tests.waiting import until
from zswarm import Swarm
from zswarm.testing import local_swarm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")


@pytest.mark.parametrize("ending", ["end of file", "ctrl-c"])
def test_a_careless_script_works_and_exits_by_itself(swarms, team, stack, ending):
    member = team.add(swarms[0], size=LARGE)
    command = [
        sys.executable,
        Path(__file__).with_name("script.py"),
        swarms[0].address,
        team.prefix,
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    script = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    stack.callback(script.kill)
    for _ in range(4):
        member.tensor.fill_(4)
        (other,) = set(member.step(timeout=2 * PATIENCE).peers) - {member.id}
    assert script.stdout.readline() == "3.0\n"
    assert psutil.Process(script.pid).children() == []
    if ending == "ctrl-c":
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "waiting\n"
        script.send_signal(signal.SIGINT)
    errors = script.communicate(timeout=PATIENCE)[1]
    if ending == "ctrl-c":
        assert (script.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    else:
        assert (script.returncode, errors) == (0, "")
    until(lambda: other not in [info.peer_id for info in swarms[0].peers()])
    assert swarms[0].engine.peer.view.dead[other].death.left


def press_ctrl_c(call, when=lambda: True):
    """Interrupt the call with a real signal, once it is asleep inside zswarm."""
    main = threading.main_thread().ident
    sleeps = [("threading.py", "wait"), ("signal_safety.py", "_wait")]

    def asleep():
        frame = sys._current_frames()[main]
        callers = []
        while frame is not None:
            callers.append((Path(frame.f_code.co_filename).name, frame.f_code.co_name))
            frame = frame.f_back
        names = {name for _, name in callers}
        return callers[0] in sleeps and "start" not in names

    def press():
        until(lambda: when() and asleep())
        signal.pthread_kill(main, signal.SIGINT)

    presser = threading.Thread(target=press)
    with pytest.raises(KeyboardInterrupt):
        presser.start()
        call()
    presser.join()


def test_ctrl_c_ends_every_blocking_call_and_the_peer_goes_on(swarms, team, stack):
    swarm, release = swarms[0], threading.Event()
    stack.callback(release.set)
    members = first, second = team(swarms[:2], size=LARGE)
    swarms[1].on("stuck", lambda *_: release.wait())
    press_ctrl_c(lambda: swarm.wait_for_peers(99, timeout=None))
    press_ctrl_c(lambda: swarm.request(second.id, "stuck", None, timeout=None))
    press_ctrl_c(lambda: first.step(timeout=None))
    assert first.averager.waiting_for() == ""

    with muted(second.swarm):
        waiting = second.start()
        press_ctrl_c(first.step, lambda: "a round" in first.averager.waiting_for())
    press_ctrl_c(second.reset)
    assert first.untouched
    assert waiting.cancel()
    assert_averaged(members, step_all(members))


def usage():
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_threads(), process.num_fds()


def at_most(before):
    return all(now <= then for now, then in zip(usage(), before, strict=True))


def test_close_and_an_interrupted_join_leave_no_thread_or_descriptor():
    def live(secret):
        with local_swarm(3, clients=[2], secret=secret) as trio:
            members = [Member(swarm, 1, "run", size=LARGE) for swarm in trio]
            outcomes([member.start() for member in members])
            members[2].averager.load_state_from_peers()
            members[0].start()
        with reserved_port() as address:
            press_ctrl_c(lambda: Swarm(address, secret=secret))

    live(None)  # pyzmq keeps one thread and its sockets for the whole process
    before = usage()
    for secret in (None, "k" * 64):
        live(secret)
    until(lambda: at_most(before))
