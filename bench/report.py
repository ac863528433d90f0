"""Tables as text, Markdown and plots."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from bench.results import Figure, Table, Target

_COLOURS = {"gloo": "#8c8c8c", "DDP": "#8c8c8c", "mpi": "#5aa05a", "hivemind": "#e0a030"}
_OWN_COLOUR = "#2a7ab0"


def render(table: Table, markdown: bool = False) -> str:
    grid = _markdown_grid if markdown else _text_grid
    header = ["", "median", "range", "samples", "sent a peer", "CPU a peer", "extra memory", ""]
    parts = [f"### {table.title}" if markdown else f"{table.scenario}: {table.title}"]
    parts.append(grid(_without_empty_columns([header, *map(_figure_row, table.figures)])))
    if table.targets:
        rows = [["", "measured", "target", "met"], *map(_target_row, table.targets)]
        parts.append(grid(_without_empty_columns(rows)))
    if table.note:
        parts.append(table.note)
    return ("\n\n" if markdown else "\n").join(parts) + "\n"


def summary(tables: Sequence[Table]) -> str:
    judged = [(t, target) for t in tables for target in t.targets if target.met is not None]
    missed = [
        "  missed: {}: {} is {}, not {}".format(table.title, *_target_row(target)[:3])
        for table, target in judged
        if not target.met
    ]
    return "\n".join([f"{len(judged) - len(missed)} of {len(judged)} targets met.", *missed])


def plot(tables: Sequence[Table], folder: Path) -> None:
    """Write one picture a scenario: a bar for each median, and a dot for each sample."""
    from matplotlib.figure import Figure as Picture

    folder.mkdir(parents=True, exist_ok=True)
    for scenario in dict.fromkeys(table.scenario for table in tables):
        panels = [
            (table.title, unit, [figure for figure in table.measured if figure.unit == unit])
            for table in tables
            if table.scenario == scenario
            for unit in dict.fromkeys(figure.unit for figure in table.measured)
        ]
        heights = [0.95 + 0.32 * len(figures) for _, _, figures in panels]
        picture = Picture(figsize=(8, sum(heights)), layout="constrained")
        grid = picture.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, unit, figures) in zip(grid[:, 0], panels, strict=True):
            for row, figure in enumerate(figures):
                colour = next((c for k, c in _COLOURS.items() if k in figure.label), _OWN_COLOUR)
                axes.barh(row, figure.median, height=0.65, color=colour)
                axes.plot(figure.samples, [row] * len(figure.samples), "k.", ms=4, alpha=0.6)
                text = "  " + _quantity(figure.median, unit)
                axes.text(max(figure.samples), row, text, va="center", fontsize=9)
            axes.set_yticks(range(len(figures)), [figure.label for figure in figures])
            axes.invert_yaxis()
            axes.set_xlim(0, 1.2 * max(max(figure.samples) for figure in figures))
            axes.set_xlabel("seconds (lower is better)" if unit == "s" else unit, fontsize=9)
            axes.set_title(title, loc="left", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
        picture.savefig(folder / f"{scenario}.png", dpi=110)


def _quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = value * 1e3, "ms"
    elif unit == "B":
        value, unit = (value / 1e6, "MB") if value >= 1e6 else (value / 1e3, "kB")
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f}{'' if unit in ('×', '%') else ' '}{unit}"


def _figure_row(figure: Figure) -> list[str]:
    if figure.failure:
        return [figure.label, *[""] * 6, figure.failure]
    low, high = (_quantity(pick(figure.samples), figure.unit) for pick in (min, max))
    return [
        figure.label,
        _quantity(figure.median, figure.unit),
        f"{low} to {high}" if len(figure.samples) > 1 else "",
        str(len(figure.samples)),
        _quantity(figure.wire_bytes, "B"),
        _quantity(figure.cpu_seconds, "s"),
        _quantity(figure.extra_memory, "B"),
        "",
    ]


def _target_row(target: Target) -> list[str]:
    bound = ""
    if target.at_most is not None:
        bound = f"≤ {_quantity(target.at_most, target.unit)}"
    elif target.at_least is not None:
        bound = f"≥ {_quantity(target.at_least, target.unit)}"
    verdict = {True: "yes", False: "NO", None: ""}[target.met]
    return [target.what, _quantity(target.value, target.unit), bound, verdict]


def _without_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _text_grid(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip()
        for row in rows
    )


def _markdown_grid(rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(rows[0]) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
