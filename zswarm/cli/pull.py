"""`zswarm pull`: writes a run's newest weights to a safetensors file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from zswarm.cli import terminal
from zswarm.cli.options import (
    OBSERVER_JOIN_SECONDS,
    Argument,
    JoinOptions,
    amount,
    join_flags,
    option,
    seconds,
)
from zswarm.errors import ConfigError, ZswarmError
from zswarm.text import printable

if TYPE_CHECKING:
    from zswarm import PulledWeights


@click.command()
@click.argument("run_id", cls=Argument, envvar="ZSWARM_RUN_ID")
@join_flags(peers_required=True)
@option("--output", "-o", required=True, metavar="FILE", help="The safetensors file to write.")
@amount(
    "--timeout",
    None,
    1e6,
    "SECONDS",
    "Wait this long for the run and its weights. By default it goes on while bytes arrive.",
)
@seconds("--join-timeout", OBSERVER_JOIN_SECONDS, "For how long --peers are tried.")
def pull(
    join_options: JoinOptions, run_id: str, output: str, timeout: float | None, join_timeout: float
) -> None:
    """Write a run's newest weights and buffers to a safetensors file.

    They come from a trainer or a keeper, under the model's own names. FILE is replaced whole or not
    at all.

    \b
    Examples:
      zswarm pull my-run -o model.safetensors --peers lab-a:31337 --secret-file swarm.key
    """
    from zswarm import pull_weights

    path = Path(os.path.realpath(os.path.expanduser(output)))
    if not output or output.endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
        raise ConfigError(f"--output must name a file, and '{printable(output)}' is something else")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
        raise ConfigError(
            f"--output cannot be written: the folder {printable(str(path.parent))} is missing or "
            "read-only"
        )
    with join_options.observe(join_timeout=join_timeout) as swarm:
        weights = pull_weights(swarm, run_id, timeout=timeout)
    _write(weights, run_id, path)
    end = ", the run's last" if weights.finished else ""
    size = f"{len(weights.tensors)} tensors, {terminal.number(path.stat().st_size / 1e6)} MB"
    terminal.echo([f"Wrote step {weights.local_epoch}{end}, to {printable(output)}: {size}."])
    if weights.left_out:
        click.echo(
            f"warning: the file lacks {len(weights.left_out)} entries of the model, such as "
            f"'{printable(weights.left_out[0])}': a run does not send frozen parameters, and the "
            "format holds only tensors. Load it over the first model, with strict=False.",
            err=True,
        )


def _write(weights: PulledWeights, run_id: str, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # The format has no ties, and loaders differ in the name that they look for: write them all.
    tensors, seen = {}, set()
    for name, tensor in weights.tensors.items():
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    metadata = {
        "format": "pt",  # which transformers asks for
        "zswarm.run_id": run_id,
        "zswarm.step": str(weights.local_epoch),
        "zswarm.finished": str(weights.finished).lower(),
    }
    try:
        with tempfile.TemporaryDirectory(prefix=".zswarm-pull-", dir=path.parent) as folder:
            (partial := Path(folder, "partial")).touch()
            mode = partial.stat().st_mode  # by the umask, which the library may not follow
            save_file(tensors, partial, metadata)
            partial.chmod(mode)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:  # the last two: a dtype
        raise ZswarmError(
            f"cannot write {printable(str(path))}: {printable(repr(error))}. Any earlier file of "
            "that name is untouched."
        ) from None
