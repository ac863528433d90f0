import logging
import os

import pytest
from click.testing import CliRunner

from tests.optim.conftest import yard  # noqa: F401
from zswarm.cli import main


@pytest.fixture(autouse=True)
def no_twins(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("ZSWARM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ZSWARM_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def cli():
    """Run a command in this process, and undo what it does to logging."""
    logger = logging.getLogger("zswarm")
    level = logger.level

    def run(*arguments, **env):
        return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)

    yield run
    logger.setLevel(level)
