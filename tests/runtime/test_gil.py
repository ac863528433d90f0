import os
import sys

import pytest

from zswarm.runtime import gil


@pytest.fixture
def usual():
    interval = sys.getswitchinterval()
    yield interval
    sys.setswitchinterval(interval + 1e-7)


def test_the_interval_is_restored_when_the_last_round_ends(usual):
    gil.shorten_switch_interval()
    gil.shorten_switch_interval()
    gil.restore_switch_interval()
    short = sys.getswitchinterval()
    gil.restore_switch_interval()
    assert short < usual == sys.getswitchinterval()


def test_an_interval_that_the_user_set_meanwhile_stays(usual):
    gil.shorten_switch_interval()
    sys.setswitchinterval(0.25)
    gil.restore_switch_interval()
    assert sys.getswitchinterval() == 0.25


def test_the_environment_can_forbid_the_change(usual, monkeypatch):
    monkeypatch.setenv("ZSWARM_KEEP_SWITCH_INTERVAL", "1")
    gil.shorten_switch_interval()
    during = sys.getswitchinterval()
    gil.restore_switch_interval()
    assert during == usual


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_forked_during_a_round_has_the_usual_interval(usual):
    gil.shorten_switch_interval()
    if (child := os.fork()) == 0:
        os._exit(sys.getswitchinterval() != usual)
    gil.restore_switch_interval()
    assert os.waitpid(child, 0)[1] == 0
