import codecs

import pytest

from zswarm.errors import ConfigError
from zswarm.net.secret import Secret, generate_key, read_key_file, write_key_file

KEY = generate_key()


def keys(value):
    return Secret(value).server_public


@pytest.mark.parametrize("text", [KEY, "correct horse café"], ids=["key", "passphrase"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.encode() + b"\r\n",
        lambda text: f"\n\n  {text}\t \r\n\r\n".encode(),
        lambda text: f"{text}\r\n".encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("é", "e\u0301").encode(),
    ],
)
def test_a_secret_is_the_same_however_its_file_was_saved(tmp_path, text, save):
    (tmp_path / "key").write_bytes(save(text))
    assert read_key_file(tmp_path / "key") == text
    assert keys(save(text)) == keys(text)


def test_a_key_survives_quotes_wrapping_and_upper_case():
    assert keys(f'"{KEY[:40]}\n{KEY[40:].upper()}"') == keys(KEY)


def test_different_secrets_give_different_keys():
    assert len({keys(value) for value in (KEY, generate_key(), "swordfish", b"\xff\0")}) == 4


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (" \r\n", "empty"),
        (b"", "empty"),
        (KEY[:-1], "truncated"),
        (KEY[:-8], "truncated"),
        (KEY[:30] + ("a" if KEY[30] != "a" else "b") + KEY[31:], "mistyped"),
        (KEY.replace("v1:", "v3:"), "newer format"),
        (f"# the lab's key\n{KEY}", "other text"),
        (7, "not int"),
    ],
    ids=range(8),
)
def test_a_damaged_secret_is_named_but_never_shown(value, hint):
    with pytest.raises(ConfigError, match=hint) as caught:
        Secret(value)
    assert KEY[16:28] not in str(caught.value)


def test_repr_hides_the_secret():
    assert repr(Secret(KEY)) == "Secret(<hidden>)"


def test_a_key_file_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "key"
    write_key_file(path)
    key = read_key_file(path)
    with pytest.raises(ConfigError, match="exists already"):
        write_key_file(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert read_key_file(path) == key


@pytest.mark.parametrize(
    ("content", "hint"), [(None, "cannot read"), (b"\n", "empty"), (b"\x80\0", "not a short")]
)
def test_an_unusable_key_file_is_named(tmp_path, content, hint):
    if content is not None:
        (tmp_path / "lab.key").write_bytes(content)
    with pytest.raises(ConfigError, match=hint) as caught:
        read_key_file(tmp_path / "lab.key")
    assert "lab.key" in str(caught.value)


def test_a_key_given_as_a_file_name_is_not_echoed():
    with pytest.raises(ConfigError, match="itself a key") as caught:
        read_key_file(KEY)
    assert KEY not in str(caught.value)


def test_the_name_of_a_key_file_is_not_taken_for_a_passphrase(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_key_file("swarm.key")
    for name in ("swarm.key", b"swarm.key", str(tmp_path / "swarm.key")):
        with pytest.raises(ConfigError, match=r"pathlib\.Path"):
            Secret(name)
    before = keys("notes")
    (tmp_path / "notes").write_text("no key")
    assert keys("notes") == before
