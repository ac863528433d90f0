"""Parses network addresses as people type them, with errors that say what to write instead."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from zswarm.errors import ConfigError
from zswarm.text import printable

WILDCARD = "0.0.0.0"

_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}\.?")
_NUMBER = re.compile(r"(?:0x[0-9a-f]*|[0-9]*)(?:\.(?:0x[0-9a-f]*|[0-9]*))*")
_ZONE = re.compile(r"[A-Za-z0-9_.-]{1,32}")
_DIGITS = re.compile(r"[0-9]+")
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?", re.DOTALL)
_MULTIADDR = re.compile(r"/(?:ip4|ip6|dns|dns4|dns6)/([^/]+)/(?:tcp|udp)/([0-9]+)")
_INVISIBLE = dict.fromkeys((0xFEFF, 0x200B))  # left behind by editors and chat windows


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port. `str()` gives the form that cards and ZeroMQ use, `tcp://host:port`."""

    host: str  # a name in lower case, or an IP address without brackets
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address; None for a name."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            return None
        return getattr(ip, "ipv4_mapped", None) or ip

    @property
    def is_wildcard(self) -> bool:
        ip = self.ip
        return ip is not None and ip.is_unspecified

    @property
    def is_loopback(self) -> bool:
        ip = self.ip
        return self.host.rstrip(".") == "localhost" if ip is None else ip.is_loopback


def parse_address(text: object, *, argument: str, listening: bool = False) -> Address:
    """Read one address, or raise a `ConfigError` that names `argument`.

    With `listening`, parts may be left out: a missing host is all interfaces, a missing port is a
    free one, and nothing at all is a free port on loopback.
    """
    if listening and text is None:
        text = ""
    if isinstance(text, Address) or (listening and type(text) is int):
        text = str(text)
    if not isinstance(text, str):
        raise ConfigError(
            f"{argument} must be an address such as 'host:port', not {type(text).__name__}."
        )
    try:
        return _parse(_trim(text), listening)
    except ValueError as error:
        raise ConfigError(f"{argument}: '{printable(text, 120)}' {error}.") from None


def parse_addresses(value: object, *, argument: str) -> tuple[Address, ...]:
    """Read a list, or one string with commas, spaces or line ends. Repeats are dropped."""
    if value is None:
        return ()
    if isinstance(value, str | Address | bytes) or not isinstance(value, Iterable):
        value = [value]
    found: list[Address] = []
    for item in value:
        words = [item]
        if isinstance(item, str):
            joined = re.sub(r"[ \t]*:[ \t]*(?=[0-9]+(?:[\s,;]|$))", ":", item)
            words = [word for word in re.split(r"[\s,;]+", joined) if _trim(word)]
        found += (parse_address(word, argument=argument) for word in words)
    return tuple(dict.fromkeys(found))


def _trim(text: str) -> str:
    return text.translate(_INVISIBLE).strip().strip("'\"").strip()


def _parse(text: str, listening: bool) -> Address:
    if not text:
        if listening:
            return Address("127.0.0.1", 0)
        raise ValueError("is empty; write host:port")
    if text.startswith("/"):
        match = _MULTIADDR.match(text)
        example = Address(match[1], int(match[2][:5])) if match else "host:port"
        raise ValueError(
            "looks like a hivemind multiaddr; zswarm takes the plain address that a zswarm peer "
            f"prints, such as {printable(str(example), 120)}"
        )
    scheme, separator, rest = text.partition("://")
    if separator:
        if scheme.lower() != "tcp":
            raise ValueError("is not a tcp:// address; write host:port or tcp://host:port")
        text = rest.rstrip("/")
    host, port = _split(text, listening)
    if port is None and not listening:
        raise ValueError("has no port; write host:port")
    address = Address(_host(host), 0 if port is None else _port(port, listening))
    if address.is_wildcard and not listening:
        raise ValueError(
            "names no machine; write the name or IP address under which others reach it, "
            "or 127.0.0.1 for this one"
        )
    return address


def _split(text: str, listening: bool) -> tuple[str, str | None]:
    if match := _BRACKETED.fullmatch(text):
        return match[1], match[2]
    if text.count(":") > 1:
        if listening and Address(text, 0).ip is not None:
            return text, None
        raise ValueError("has several colons; write host:port, and IPv6 as [::1]:port")
    if _DIGITS.fullmatch(text):
        return "", text
    host, colon, port = text.partition(":")
    return host.strip(), port if colon else None


def _host(text: str) -> str:
    if text in ("", "*"):
        return WILDCARD
    if (ip := Address(text, 0).ip) is not None:
        if "%" in text and not _ZONE.fullmatch(text.partition("%")[2]):
            raise ValueError("has no valid interface after its %")
        return str(ip)
    try:
        name = text.encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    # The system would read "10.1" or "010.0.0.1" as some other IP address.
    if len(name) > 253 or not _NAME.fullmatch(name) or _NUMBER.fullmatch(name):
        raise ValueError("has no valid host name or IP address")
    return name


def _port(text: str, listening: bool) -> int:
    text = text.strip()
    if listening and text == "*":
        return 0
    lowest = 0 if listening else 1
    if not _DIGITS.fullmatch(text) or len(text) > 5 or not lowest <= int(text) <= 65535:
        raise ValueError(f"needs a port from {lowest} to 65535")
    return int(text)
