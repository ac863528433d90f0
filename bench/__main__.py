"""python -m bench [SCENARIO ...]"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import click
import psutil

from bench import mpi, report
from bench.harness import SCENARIOS, SYSTEMS, Run, Unavailable, find_hivemind
from bench.results import Table

_HERE = Path(__file__).parent
for _path in (*sorted(_HERE.glob("scenarios/[a-z]*.py")), *_HERE.glob("training.py")):
    importlib.import_module(".".join(_path.relative_to(_HERE.parent).with_suffix("").parts))

_EPILOG = "\b\nScenarios:\n" + "\n".join(
    f"  {name:15} {(function.__doc__ or '').strip().partition(chr(10))[0]}"
    for name, function in SCENARIOS.items()
)


class _Several(click.ParamType):
    """Values separated by commas."""

    name = "a,b"

    def __init__(self, kind: click.ParamType) -> None:
        self.kind = kind

    def convert(self, value: Any, param: Any, ctx: Any) -> list[Any]:
        return [self.kind.convert(part.strip(), param, ctx) for part in value.split(",")]


_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)


def _check_checkout(context: click.Context, option: click.Parameter, path: Path | None) -> Any:
    """Without this check, the workers would fall back on this checkout and compare it to itself."""
    if path is not None and not (path / "zswarm" / "__init__.py").is_file():
        raise click.BadParameter(f"{path} holds no package zswarm")
    return path


@click.command(epilog=_EPILOG, context_settings={"max_content_width": 100})
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--systems", type=_Several(click.Choice(SYSTEMS)), help="Compare only these.")
@click.option("--peers", type=_Several(click.IntRange(min=2)), help="Group sizes.")
@click.option("--rounds", type=_COUNT, help="Timed rounds for each figure.")
@click.option("--floats", type=_COUNT, help="The payload, in place of the scenario's own.")
@click.option(
    "--baseline",
    type=_PATH,
    callback=_check_checkout,
    help="Another checkout of zswarm, for `training` and `diloco` to measure in turns.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="For training.")
@click.option("--congestion-control", default="cubic", show_default=True, help="On shaped links.")
@click.option("--json", "json_file", type=_PATH, help="Write all samples to this file.")
@click.option("--plots", type=_PATH, help="Write a picture for each scenario to this folder.")
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--load",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Measure nothing, and show a --json file. A later file replaces a scenario.",
)
@click.option("--profile", type=_PATH, help="Have py-spy write one peer's stacks to this folder.")
@click.option("--py-spy", default="--nonblocking --rate 250", show_default=True, help="Its flags.")
def main(names: tuple[str, ...], **options: Any) -> None:
    """Measure zswarm beside gloo, Open MPI and hivemind, checking every result.

    By default it runs all scenarios. Shaped links, byte counts and hivemind need root. Set
    ZSWARM_BENCH_HIVEMIND_PYTHON to a Python that has hivemind, or let `make bench` install one. The
    exit status is 1 if zswarm fails or gives a wrong result. A missed target is only reported, and
    so is a rival's crash or wrong result.
    """
    results: dict[str, Any] = {"machine": {}, "tables": [], "skipped": {}, "failed": {}}
    tables: list[Table] = []

    def show(table: Table) -> None:
        tables.append(table)
        click.echo(report.render(table, options["markdown"]))
        results["tables"].append(table.to_json())

    try:
        if options["load"]:
            _load(options["load"], names, results, show)
        else:
            _measure(options, names, results, show)
    finally:
        if (path := options["json_file"]) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(results, indent=1) + "\n")
    if options["plots"] is not None:
        report.plot(tables, options["plots"])
    click.echo(report.summary(tables))
    for outcome in ("skipped", "failed"):
        for name, reason in results[outcome].items():
            click.echo(f"{name} {outcome}: {reason}")
    sys.exit(1 if results["failed"] else 0)


def _measure(
    options: dict[str, Any], names: tuple[str, ...], results: dict[str, Any], show: Any
) -> None:
    run = Run(
        chosen_systems=options["systems"] or (),
        chosen_peers=options["peers"] or (),
        chosen_rounds=options["rounds"],
        chosen_floats=options["floats"],
        baseline=options["baseline"],
        device=options["device"],
        congestion_control=options["congestion_control"],
        profile_folder=options["profile"],
        py_spy_options=options["py_spy"],
    )
    results["machine"] = _describe_machine() | {"shaped_links_use": run.congestion_control}
    if not find_hivemind() and "hivemind" in (run.chosen_systems or SYSTEMS):
        results["skipped"]["hivemind"] = "it needs root and ZSWARM_BENCH_HIVEMIND_PYTHON"
    if not mpi.available() and "mpi" in (run.chosen_systems or SYSTEMS):
        results["skipped"]["mpi"] = "it needs Open MPI's mpirun, and the package mpi4py"
    with contextlib.closing(run):
        for name in names or SCENARIOS:
            start = time.monotonic()
            try:
                for table in SCENARIOS[name](run):
                    if not table.figures:
                        raise Unavailable("it has none of the chosen systems")
                    table.scenario = name
                    show(table)
            except Unavailable as reason:
                results["skipped"][name] = str(reason)
            except Exception as error:
                traceback.print_exc()
                results["failed"][name] = f"{type(error).__name__}: {error}".strip()
            click.echo(f"({name} took {time.monotonic() - start:.0f} s)\n", err=True)


def _load(
    paths: tuple[Path, ...], names: tuple[str, ...], results: dict[str, Any], show: Any
) -> None:
    scenarios: dict[str, list[Table]] = {}
    for path in paths:
        saved = json.loads(path.read_text())
        if results["machine"] and results["machine"] != saved["machine"]:
            raise click.UsageError(f"{path} comes from another machine or set-up. Load it alone.")
        results["machine"] = saved["machine"]
        loaded = [Table.from_json(record) for record in saved["tables"]]
        for name in dict.fromkeys(table.scenario for table in loaded):
            scenarios[name] = [table for table in loaded if table.scenario == name]
            results["skipped"].pop(name, None)
            results["failed"].pop(name, None)
        results["skipped"] |= saved["skipped"]
        results["failed"] |= saved["failed"]
    for name in names or scenarios:
        for table in scenarios.get(name, []):
            show(table)


def _describe_machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in ("torch", "pyzmq")},
    }


if __name__ == "__main__":
    main(prog_name="python -m bench")
