"""Four processes start from different weights, and end with their mean. Needs no download.

python examples/average_small_model.py
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn.utils import parameters_to_vector

import zswarm

PEERS = 4


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.TransformerEncoderLayer(d_model=256, nhead=4)


def run_peer(rank, address):
    torch.set_num_threads(1)
    model = make_model(seed=rank)
    tensors = dict(model.named_parameters())
    with (
        zswarm.Swarm(address, name=f"peer-{rank}") as swarm,
        zswarm.Averager(swarm, tensors, prefix="small-model", min_group_size=PEERS) as averager,
    ):
        result = averager.step()  # averages the model's parameters in place
    print(f"peer {rank}: averaged with {len(result.peers) - 1} others", flush=True)
    return parameters_to_vector(model.parameters()).detach().numpy()


def main():
    spawn = multiprocessing.get_context("spawn")
    with zswarm.Swarm() as meeting_point, ProcessPoolExecutor(PEERS, spawn) as pool:
        print(f"{PEERS} peers meet at {meeting_point.address}", flush=True)
        results = list(pool.map(run_peer, range(PEERS), [meeting_point.address] * PEERS))

    starts = [parameters_to_vector(make_model(rank).parameters()) for rank in range(PEERS)]
    error = abs(results[0] - torch.stack(starts).mean(dim=0).detach().numpy()).max()
    if any(result.tobytes() != results[0].tobytes() for result in results):
        raise SystemExit("The peers hold different weights.")
    if not error < 1e-6:
        raise SystemExit(f"The weights are off the mean by {error:.1e}.")
    print(f"All hold the same {results[0].size:,} weights, within {error:.1e} of the mean.")


if __name__ == "__main__":
    main()
