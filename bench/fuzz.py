"""python -m bench.fuzz: coverage-guided fuzzing of all that reads another peer's bytes."""

from __future__ import annotations

import importlib
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import click

from bench.fuzzing import TARGETS, load
from bench.fuzzing.mutation import Mutator

_MAX_INPUT_BYTES = 16384
_SECONDS_PER_INPUT = 10
_MEMORY_MIB = 2048
_START_SECONDS = 120  # for imports and seeds, on a busy machine


def _fuzz(name: str, flags: list[str], folder: Path) -> None:
    """Runs in a process of its own, which libFuzzer ends."""
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    import atheris

    if name in ("values", "layouts", "chunks", "codecs"):
        importlib.import_module("torch").set_num_threads(1)
    with atheris.instrument_imports(include=["zswarm"], exclude=["zswarm.testing"]):
        target = load(name)
    seeds, corpus = target.seeds(), folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    # Looked up at each call, because Fuzz() replaces it.
    mutator = Mutator(seeds, target.preamble, lambda data, size: atheris.Mutate(data, size))
    atheris.Setup([name, *flags, str(corpus)], target.run, custom_mutator=mutator)
    atheris.Fuzz()


def _campaign(name: str, seconds: int, seed: int, findings: Path) -> bool:
    flags = [
        f"-max_total_time={seconds}",
        f"-seed={seed}",
        f"-max_len={_MAX_INPUT_BYTES}",
        f"-timeout={_SECONDS_PER_INPUT}",
        f"-rss_limit_mb={_MEMORY_MIB}",
        f"-artifact_prefix={findings / name}-",
        "-print_final_stats=1",
    ]
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("spawn").Process(
            target=_fuzz, args=(name, flags, Path(folder))
        )
        process.start()
        try:
            process.join(seconds + _START_SECONDS)
        finally:
            process.kill()
            process.join()
        log = Path(folder, "log").read_text(errors="backslashreplace")
    runs = int(_last(r"number_of_executed_units: (\d+)", log) or 0)
    edges = [int(count) for count in re.findall(r" cov: (\d+)", log)] or [0]
    seeded = _last(r"INITED cov: (\d+)", log) or "?"
    clean = process.exitcode == 0 and runs > 0
    verdict = "no finding" if clean else "FAILED"
    click.echo(f"{name:<10} {runs:>9,} runs  {edges[-1]:>5} edges ({seeded} by seeds)  {verdict}")
    if not clean:
        lines = [line[:300] for line in log.splitlines() if not line.startswith(("#", "INFO"))]
        click.echo("\n".join(lines[-40:]))
        if saved := _last(r"Test unit written to (.+)", log):
            click.echo(f"Again: python -m bench.fuzz {name} --replay {saved}")
    return clean


def _last(pattern: str, log: str) -> str:
    return "".join(re.findall(pattern, log)[-1:])


@click.command()
@click.argument("target", required=False, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=15, type=click.IntRange(1), help="For each target.")
@click.option("--seed", default=0, type=click.IntRange(0), help="0 draws one.")
@click.option("--findings", default="build/fuzz", type=click.Path(file_okay=False, path_type=Path))
@click.option("--replay", type=click.File("rb"), help="Run one saved input of TARGET.")
def main(target: str | None, seconds: int, seed: int, findings: Path, replay) -> None:
    """Fuzz TARGET, or each in turn. No socket is opened.

    A finding is any exception but a refusal, a broken invariant, an input that takes 10 s, or
    2 GiB of memory. Its input is saved under --findings, and the exit status is 1.
    """
    if replay is not None:
        if target is None:
            raise click.UsageError("--replay needs the TARGET that the input belongs to.")
        load(target).run(replay.read())
        click.echo("no finding")
        return
    if importlib.util.find_spec("atheris") is None:
        raise click.ClickException("fuzzing needs atheris: pip install '.[fuzz]'")
    findings.mkdir(parents=True, exist_ok=True)
    names = [target] if target else list(TARGETS)
    failed = [name for name in names if not _campaign(name, seconds, seed, findings)]
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
