import re
import stat
import subprocess
import sys
import urllib.request
from pathlib import Path

import click
import pytest

import zswarm
from tests.cli.kit import running
from zswarm.cli import main

# The command itself, which ends by saying whether torch was imported.
TELLING = [
    sys.executable,
    "-c",
    "import atexit, sys; from zswarm.cli import main; "
    "atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); main()",
]
COMMANDS = sorted(main.commands)


def test_the_version_is_the_packages(cli):
    assert cli("--version").output == f"zswarm {zswarm.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_examples_whose_flags_exist(cli, command):
    examples = re.findall(rf"zswarm {command} [^|#\n]*", cli(command, "--help").output)
    flags = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert examples
    assert set(re.findall(r"--[a-z-]+", " ".join(examples))) <= flags


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_a_twin_and_stands_in_the_manual(command):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for flag in main.commands[command].params:
        assert flag.envvar.startswith("ZSWARM_")
        if isinstance(flag, click.Option):
            assert flag.envvar == "ZSWARM_" + flag.opts[0][2:].upper().replace("-", "_")
            assert f"`{flag.opts[0]}" in manual


def test_only_commands_that_average_import_torch():
    with running("node", "--dashboard", "0", program=TELLING) as node:
        address, _, dashboard = (node.stdout.readline().strip() for _ in range(3))
        for path in ("", "status.json", "metrics"):
            urllib.request.urlopen(dashboard.split()[1] + path, timeout=30).close()
        peers = ["--peers", address]
        for arguments in (
            ["--help"],
            ["status", *peers],
            ["doctor", *peers],
            ["bench", *peers, "--link-seconds", "0.05"],
        ):
            done = subprocess.run([*TELLING, *arguments], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, "False\n"), arguments
        node.terminate()
        assert node.communicate()[1] == "False\n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["status"], "--peers"),
        (["status", "--peers", " "], "--peers is empty"),
        (["status", "--peers", "no-port"], "--peers: 'no-port' has no port"),
        (["status", "--peers", "127.0.0.1:1", "--interval", "nan"], "--interval"),
        (["doctor", "--peers", "127.0.0.1:1", "--announce", "x"], "--announce"),
        (["node", "--listen", "a:b:c"], "listen"),
        (["node", "--listen", ":0"], "needs a secret"),
        (["node", "--secret-file", "missing.key"], "cannot read the secret file"),
        (["node", "--secret", "on the command line"], "No such option"),
        (["node", "--dashboard", "127.0.0.1:99999"], "dashboard"),
        (["node", "--aux", "x" * 300], "prefix"),
        (["bench"], "--peers"),
        (["bench", "--megabytes", "0"], "--megabytes"),
    ],
)
def test_a_bad_flag_is_named_with_exit_code_2(cli, arguments, named):
    result = cli(*arguments)
    assert result.exit_code == 2
    assert named in result.output


def test_keygen_writes_a_private_key_and_never_replaces_one(cli, tmp_path):
    path = tmp_path / "swarm.key"
    result = cli("keygen", path)
    key = path.read_text()
    assert result.exit_code == 0
    assert key.strip() not in result.output
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert cli("keygen", path).exit_code == 2
    assert path.read_text() == key


def test_a_secret_comes_from_a_flag_or_from_either_variable(cli, tmp_path):
    key, path = cli("keygen", "-").output, tmp_path / "swarm.key"
    path.write_text(key)
    with zswarm.Swarm(secret=key) as swarm:
        peers = {"ZSWARM_PEERS": swarm.address}
        assert cli("status", **peers).exit_code == 4
        assert cli("status", **peers, ZSWARM_SECRET=key).exit_code == 0
        assert cli("status", **peers, ZSWARM_SECRET_FILE=str(path)).exit_code == 0
        assert cli("status", "--secret-file", path, **peers, ZSWARM_SECRET="other").exit_code == 0
