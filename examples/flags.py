"""The command line that the training examples share."""

import argparse
from pathlib import Path

import zswarm

from corpora import FASHION_MNIST


def parser(description, steps=None, epochs=None, images=False):
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("--peers", default="", help="any peers of the swarm, as host:port")
    flags.add_argument("--listen", help="where to listen; :PORT is all interfaces")
    flags.add_argument("--secret-file", type=Path, help="from `zswarm keygen`, beyond one machine")
    flags.add_argument("--min-peers", type=int, default=1, help="take no step with fewer")
    flags.add_argument("--steps", type=int, default=steps, help="the global step to stop at")
    if epochs:
        flags.add_argument("--epochs", type=int, default=epochs, help="of all peers together")
    flags.add_argument("--output", type=Path, help="a folder for this peer's results")
    if images:
        flags.add_argument(
            "--data", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's folder"
        )
    return flags


def join(args):
    swarm = zswarm.Swarm(args.peers, listen=args.listen, secret=args.secret_file)
    if swarm.address:
        print(f"Others can join with --peers {swarm.address}", flush=True)
    args.output = args.output or Path("build", swarm.name)
    args.output.mkdir(parents=True, exist_ok=True)
    return swarm
