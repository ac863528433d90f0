"""Makes text from users and peers safe to print, and removes what an env file leaves around it."""

import re

# A pair of one kind with no third between them, straight or as a word processor writes them.
_QUOTED = re.compile(r"""\"([^"]*)"|'([^']*)'|“([^”]*)”|‘([^’]*)’""")


def is_quoted(text: str) -> bool:
    return _QUOTED.fullmatch(text) is not None


def unquoted(text: str) -> str:
    """The text without the blanks and the quotes around it.

    A shell removes those from a variable's value, but `docker run --env-file` and `set` on Windows
    keep the quotes, and a file from Windows adds a carriage return.
    """
    text = text.strip()
    return text[1:-1].strip() if is_quoted(text) else text


def printable(text: str, limit: int = 400) -> str:
    """Escape line ends and terminal controls, and cut the text at `limit` characters."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
