"""Formats tables and figures for a terminal.

Text from peers must have passed `zswarm.text.printable` before it gets here.
"""

from __future__ import annotations

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from zswarm.dashboard.overview import Finding

NOTHING = "-"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table. A heading that begins with > aligns its column to the right."""
    right = [heading.startswith(">") for heading in headings]
    lines = [
        [heading and click.style(heading.removeprefix(">"), dim=True) for heading in headings],
        *rows,
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def pad(cell: str, column: int) -> str:
        gap = " " * (widths[column] - _width(cell))
        return gap + cell if right[column] else cell + gap

    return ["  ".join(pad(cell, i) for i, cell in enumerate(line)).rstrip() for line in lines]


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 0.9995:
        return f"{seconds * 1000:.{2 if seconds < 0.01 else 3}g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def advice(label: str, colour: str | None, cause: str, remedy: str, indent: int) -> list[str]:
    """Return the lines of a labelled cause, with the remedy below it. Text starts at `indent`."""
    first, *rest = cause.split("\n")
    rest += [f"-> {remedy}"] if remedy else []
    head = click.style(label.ljust(indent), fg=colour, bold=True)
    return [head + first, *(" " * indent + line for line in rest)]


def finding_lines(finding: Finding) -> list[str]:
    colour = "red" if finding.severity == "problem" else "yellow"
    return advice(finding.kind, colour, finding.cause, finding.remedy, 13)


def echo_json(value: object) -> None:
    """Print a value as one line of ASCII JSON."""
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value), allow_nan=False))


def echo(lines: Iterable[str]) -> None:
    """Print lines, and escape any character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _width(text: str) -> int:
    """The columns that text takes on a terminal."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in click.unstyle(text)
    )
