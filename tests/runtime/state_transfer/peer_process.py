"""A donor or a joiner in a process of its own. It takes one command a line, and answers each."""

import json
import sys

import torch

import zswarm


def main():
    options = json.loads(sys.argv[1])
    generator = torch.Generator().manual_seed(options.pop("seed"))
    weights = torch.randn(options.pop("elements"), generator=generator)
    with (
        zswarm.Swarm(**options) as swarm,
        zswarm.Averager(swarm, [weights], prefix="run") as averager,
    ):
        print(swarm.peer_id, flush=True)
        for command in map(str.strip, sys.stdin):
            if command == "edit":
                with averager.get_tensors():
                    weights.add_(1)
            elif command == "load":
                averager.load_state_from_peers(wait=False)
            print("done", flush=True)


if __name__ == "__main__":
    main()
