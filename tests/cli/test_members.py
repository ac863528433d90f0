import json
import quopri
import textwrap
from pathlib import Path

import pytest

from tests.averaging import reserved_port
from tests.cli.kit import running
from tests.waiting import until
from zswarm import ConfigError, Swarm, keys

OWNER = ("--secret-file", "owner.key")


@pytest.fixture(autouse=True)
def owner_key(cli, tmp_path, monkeypatch, no_twins):
    monkeypatch.chdir(tmp_path)
    assert "zswarm invite NAME" in cli("keygen", "--owner", "owner.key").output


@pytest.fixture
def owner(stack):
    return stack.enter_context(Swarm(secret=Path("owner.key"), name="node"))


def test_an_invitation_is_all_that_a_member_needs(cli, owner):
    assert cli("invite", "Alice", *OWNER, "--peers", owner.address).exit_code == 0
    assert Path("alice.key").stat().st_mode & 0o077 == 0
    result = cli("status", "--secret-file", "alice.key")
    assert result.exit_code == 0 and "owner/node" in result.output


def test_members_lists_the_invited_the_revoked_and_their_peers(cli, owner, stack):
    assert "Nobody was invited" in cli("members", *OWNER).output
    for name in ("alice", "bob", "carol"):
        cli("invite", name, *OWNER, "--peers", owner.address)
    stack.enter_context(Swarm(secret=Path("alice.key"), name="pc"))
    assert cli("revoke", "bob", *OWNER, "--peers", owner.address).output == "Revoked 'bob'.\n"
    assert owner.revoked() == ["bob"]
    assert cli("members", *OWNER).output == "alice  invited\nbob    revoked\ncarol  invited\n"
    rows = json.loads(cli("members", *OWNER, "--peers", owner.address, "--json").output)
    assert rows[:3] == [
        {"member": "alice", "state": "invited", "peers": ["alice/pc"]},
        {"member": "bob", "state": "revoked", "peers": []},
        {"member": "carol", "state": "invited", "peers": []},
    ]


def test_a_revoked_node_ends_and_says_why(cli, owner):
    cli("invite", "bob", *OWNER, "--peers", owner.address)
    with running("node", "--secret-file", "bob.key") as node:
        until(lambda: owner.peers())
        cli("revoke", "bob", *OWNER, "--peers", owner.address)
        assert node.wait(60) == 4
        errors = node.stderr.read()
    assert "has revoked the invitation of 'bob'" in errors and "Traceback" not in errors


def test_a_revocation_is_kept_while_the_swarm_is_down(cli, monkeypatch):
    monkeypatch.setattr("zswarm.cli.members.OBSERVER_JOIN_SECONDS", 0.1)
    cli("invite", "bob", *OWNER)
    with reserved_port() as address:
        result = cli("revoke", "bob", *OWNER, "--peers", address)
    assert result.exit_code == 3 and "on this machine only" in result.output
    with Swarm(secret=Path("owner.key")) as node:
        assert node.revoked() == ["bob"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["invite", "eve", "--secret-file", "alice.key"], "only the swarm's owner can invite"),
        (["revoke", "bob", "--secret-file", "alice.key"], "only the swarm's owner can revoke"),
        (["invite", "eve", "--secret-file", "swarm.key"], "keygen --owner"),
        (["invite", "eve"], "no key was given"),
        (["invite", "../eve", *OWNER], "cannot be a member's name"),
        (["invite", "\x1b[2J", *OWNER], r"'\x1b[2j' cannot be"),
        (["invite", "Owner", *OWNER], "the owner's own peers"),
        (["invite", "gone", *OWNER], "is revoked"),
        (["invite", "eve", *OWNER, "-o", "owner.key"], "exists already"),
        (["revoke", "alcie", *OWNER, "--peers", "127.0.0.1:1"], "was not invited"),
    ],
)
def test_mistakes_are_named(cli, arguments, error):
    cli("keygen", "swarm.key")
    cli("invite", "alice", *OWNER, "--peers", "127.0.0.1:1")
    keys.revoke(Path("owner.key"), "gone")
    result = cli(*arguments)
    assert result.exit_code == 2 and error in result.output
    assert keys.describe_key(Path("owner.key")).invited == ("alice",)


def test_inviting_a_name_again_warns_and_gives_the_same_member(cli):
    first, second = (cli("invite", "alice", *OWNER, "-o", "-") for _ in range(2))
    assert "invited before" in second.stderr and first.stdout == second.stdout


def wrapped(text, start="", end="\n"):
    return "".join(start + line + end for line in textwrap.wrap(text, 72, break_on_hyphens=False))


@pytest.mark.parametrize("kind", ["owner", "member"])
@pytest.mark.parametrize(
    "journey",
    [
        lambda text: wrapped(text, end="\r\n").encode("utf-16"),
        lambda text: wrapped(text, start="> ").encode("utf-8-sig"),
        lambda text: wrapped(text, start="\xa0 ", end="\u200b\n").encode(),
        lambda text: quopri.encodestring(text.encode()),
        lambda text: f"“{text.upper()}”".encode(),
    ],
    ids=["Notepad", "a reply", "a web page", "quoted-printable", "a word processor"],
)
def test_a_key_survives_mail_and_editors(kind, journey):
    key = keys.read_key_file("owner.key")
    key = key if kind == "owner" else keys.invite(key, "zoë", "lab-a:31337,[::1]:7")
    Path("copy.key").write_bytes(journey(key))
    assert keys.describe_key(Path("copy.key")) == keys.describe_key(key)
    assert keys.describe_key(key).kind == kind


def test_no_damage_to_an_invitation_goes_unnoticed():
    key = keys.invite(Path("owner.key"), "alice", "lab-a:31337")
    start = len("zswarm-key-")
    cut = [key[:at] for at in range(start, len(key))]
    mistyped = [
        key[:at] + "ab"[key[at] == "a"] + key[at + 1 :] for at in range(start, len(key) - 1)
    ]
    for damaged in [*cut, *mistyped, key.replace("member", "owner")]:
        with pytest.raises(ConfigError, match="truncated or mistyped"):
            keys.describe_key(damaged)
