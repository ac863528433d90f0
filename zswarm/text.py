"""Makes text from users and peers safe to print."""


def printable(text: str, limit: int = 400) -> str:
    """Escape line ends and terminal controls, and cut the text at `limit` characters."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
