import os
import sys

import pytest

from zswarm.runtime import interpreter


@pytest.fixture
def usual():
    interval = sys.getswitchinterval()
    yield interval
    sys.setswitchinterval(interval + 1e-7)


def test_the_interval_is_restored_when_the_last_round_ends(usual):
    interpreter.hurry()
    interpreter.hurry()
    interpreter.relax()
    short = sys.getswitchinterval()
    interpreter.relax()
    assert short < usual == sys.getswitchinterval()


def test_an_interval_that_the_user_set_meanwhile_stays(usual):
    interpreter.hurry()
    sys.setswitchinterval(0.25)
    interpreter.relax()
    assert sys.getswitchinterval() == 0.25


def test_the_environment_can_forbid_the_change(usual, monkeypatch):
    monkeypatch.setenv("ZSWARM_KEEP_SWITCH_INTERVAL", "1")
    interpreter.hurry()
    during = sys.getswitchinterval()
    interpreter.relax()
    assert during == usual


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_forked_during_a_round_has_the_usual_interval(usual):
    interpreter.hurry()
    if (child := os.fork()) == 0:
        os._exit(sys.getswitchinterval() != usual)
    interpreter.relax()
    assert os.waitpid(child, 0)[1] == 0
