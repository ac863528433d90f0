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
# The files of a swarm that was made for this test.
OWNER_KEY = "zswarm-key-v2:owner:vtxbal2lfhuht7qntexwiuyuspde2luxp2z6jmqlgfrspms2tzpmzxbi"
INVITATION = (
    "zswarm-key-v2:member:s3ccbkt7udptmnakghsj5kagtqpx7o66j2ewtbix33273suq5jgzrfcqyqqbt3jm7nbpp"
    "gl3memodbnocui7wibrnj5z7vw3evlf7dmoeblnuuvfmfwgsy3fyqqhzu3qiif2ylflcpdkqmvs456436vnbbqeyhs"
    "vacfo4rwxcugyblweiaf46kk6xpyope2noiaj2lgih3dyu67k5vouh4daiymbejkc45v3kq3rdbfbizjb57m2yf675"
    "yr34g7aapvspo3sn2m7wu264twidxidsg2xiy3qhixs6mjsg4xdalrqfyytumzrgm3tpwxvmi"
)
STATE_FOLDER = "84a8c352dc184b4e081febe0"
REVOCATION = (
    '{"format":1,"member":"alice","signature":"7Jel+jf5ThqmTBfTFwMSFkhzvXCnc5D0I2c+4ihEHVyj1poK'
    'wTi+dpD2SOflKJB+MaxFAvc5G04nUXDLLnT5AA=="}'
)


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


def test_any_command_that_joins_spreads_what_its_machine_has_noted(cli, owner):
    keys.revoke(Path("owner.key"), "bob")
    assert cli("status", *OWNER, "--peers", owner.address).exit_code == 0
    until(lambda: owner.revoked() == ["bob"])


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
        (["revoke", "alice/pc", *OWNER, "--peers", "127.0.0.1:1"], "the part before the slash"),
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


@pytest.mark.parametrize("kind", ["owner", "member"])
@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: text[1:],
        lambda text: text.rpartition(":")[2],
        lambda text: text.replace("-", "\u2011"),
        lambda text: text[:5] + "=\r\n" + text[5:],
    ],
    ids=["a short selection", "a double click", "a word processor's hyphens", "a soft line break"],
)
def test_a_key_without_its_beginning_is_not_taken_for_a_passphrase(kind, mangle):
    key = keys.read_key_file("owner.key")
    key = key if kind == "owner" else keys.invite(key, "alice", "127.0.0.1:1")
    with pytest.raises(ConfigError, match="beginning is missing or changed"):
        Swarm(secret=mangle(key))


def test_an_owners_key_does_not_get_the_name_of_a_shared_one(cli):
    Path("owner.key").unlink()
    assert cli("keygen", "--owner").exit_code == 0
    assert keys.describe_key(Path("owner.key")).kind == "owner" and not Path("swarm.key").exists()


def test_a_node_does_not_offer_its_own_key_to_others():
    with running("node", *OWNER) as node:
        address, hint = node.stdout.readline(), node.stdout.readline()
    assert hint.startswith("Invite with: zswarm invite") and hint.endswith(address)


def test_an_invitation_that_leads_nowhere_draws_warnings(cli, caplog):
    assert "on loopback" in cli("invite", "alice", *OWNER, "--peers", "127.0.0.1:1").stderr
    assert "holds no address" in cli("invite", "bob", *OWNER).stdout
    Swarm(secret=Path("bob.key"), listen="127.0.0.1:0").close()  # as a meeting point does
    assert "a swarm of its own" not in caplog.text
    Swarm(secret=Path("bob.key")).close()
    assert "a swarm of its own" in caplog.text


def test_an_invitation_that_cannot_be_noted_leaves_no_file(cli, monkeypatch):
    monkeypatch.setenv("ZSWARM_STATE_DIR", "owner.key")
    result = cli("invite", "alice", *OWNER)
    assert result.exit_code == 2 and "Set ZSWARM_STATE_DIR" in result.output
    assert not Path("alice.key").exists()


def test_the_files_of_this_format_keep_their_meaning(monkeypatch):
    Path("old.key").write_text(INVITATION)
    folder = Path("state", STATE_FOLDER)
    folder.mkdir(parents=True)
    (folder / "any.revoked").write_text(REVOCATION)
    monkeypatch.setenv("ZSWARM_STATE_DIR", "state")
    expected = keys.KeyInfo("member", "alice", ("tcp://127.0.0.1:31377",), (), ("alice",))
    assert keys.describe_key(Path("old.key")) == expected
    assert keys.describe_key(OWNER_KEY).revoked == ("alice",)
