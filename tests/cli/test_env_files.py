"""Variables as `docker run --env-file` passes them, with quotes, blanks and carriage returns."""

import logging

import pytest

import zswarm
from zswarm.cli import main

FORMS = ['"{}"', "'{}'", "{}\r", '"{}"\r', " {} ", '" {} "', "“{}”"]
SETTINGS = {
    "PEERS": "127.0.0.1:1 127.0.0.1:2",
    "AUX": "my-run other",
    "NAME": "lab a",
    "SECRET_FILE": "my key.txt",
    "INSECURE": "true",
    "LOG_LEVEL": "info",
    "PEER_TIMEOUT": "2.5",
    "DASHBOARD": "8080",
    "DASHBOARD_HOST": "lab-a",
}


def parsed(monkeypatch, *flags, **settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"ZSWARM_{name}", value)
    return main.commands["node"].make_context("node", list(flags)).params


@pytest.mark.parametrize("form", FORMS)
def test_a_value_means_what_it_would_in_a_shell(monkeypatch, form):
    unset, clean = parsed(monkeypatch), parsed(monkeypatch, **SETTINGS)
    assert parsed(monkeypatch, **{k: form.format(v) for k, v in SETTINGS.items()}) == clean
    assert parsed(monkeypatch, **dict.fromkeys(SETTINGS, form.format(""))) == unset


def test_each_of_several_values_may_have_its_own_quotes(monkeypatch):
    assert parsed(monkeypatch, AUX='"a" "b"')["aux"] == ("a", "b")


def test_a_flag_keeps_its_quotes_and_says_so(monkeypatch, capsys):
    assert parsed(monkeypatch, "--aux", '"my-run"')["aux"] == ('"my-run"',)
    assert 'the quotes in --aux "my-run"' in capsys.readouterr().err


def test_keygen_writes_the_file_that_the_other_commands_read(cli, tmp_path):
    assert cli("keygen", ZSWARM_SECRET_FILE=f'"{tmp_path / "a.key"}"\r').exit_code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.key"]


@pytest.mark.parametrize("value", ['""', "''", '" "\r'])
def test_a_pair_of_quotes_is_no_passphrase(cli, value):
    with zswarm.Swarm() as swarm:
        result = cli("status", "--peers", swarm.address, ZSWARM_SECRET=value)
    assert result.exit_code == 2
    assert "only a pair of quotes" in result.output


def test_a_passphrase_keeps_its_quotes_and_both_sides_are_told(cli, caplog):
    with caplog.at_level(logging.WARNING), zswarm.Swarm(secret='"two words"') as swarm:
        assert "begins and ends with quotes" in caplog.text
        assert "two words" not in caplog.text
        assert cli("status", "--peers", swarm.address, ZSWARM_SECRET='"two words"\r').exit_code == 0
        denied = cli("status", "--peers", swarm.address, ZSWARM_SECRET="two words")
    assert denied.exit_code == 4
    assert "quotes" in denied.output


def test_the_quoted_name_of_a_key_file_is_no_passphrase(cli, tmp_path):
    cli("keygen", tmp_path / "a.key")
    with pytest.raises(zswarm.ConfigError, match="name of a key file"):
        zswarm.Swarm(secret=f'"{tmp_path / "a.key"}"')
