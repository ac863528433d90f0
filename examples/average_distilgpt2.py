"""Four processes load distilgpt2, change it differently, and average it: exactly, then as int8.

Needs the `examples` extra, about 6 GB of memory, and a download of 350 MB on the first run.

    python examples/average_distilgpt2.py
"""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

import zswarm

PEERS = 4
# As a part of a tensor's largest magnitude. int8 rounds twice, each time by at most 1/253 of it.
ALLOWED_ERROR = {"none": 1e-6, "int8": 2 / 253}


def changed(weight, rank):
    """What a peer makes of a pretrained tensor. It stands in for local training."""
    noise = torch.randn(weight.shape[-1], generator=torch.Generator().manual_seed(rank))
    return weight * (1 + 0.05 * rank) + 0.01 * noise


def largest_error(tensors, pretrained):
    """How far the tensors are from the directly computed mean."""
    errors = []
    for name, weight in pretrained.items():
        mean, peak = torch.zeros_like(weight), 0.0
        for rank in range(PEERS):
            contribution = changed(weight, rank)
            mean += contribution / PEERS
            peak = max(peak, contribution.abs().max())
        errors.append((tensors[name] - mean).abs().max() / peak)
    return torch.stack(errors).max().item()


@torch.no_grad()
def run_peer(rank, address):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tensors = dict(model.named_parameters())
    pretrained = {name: tensor.clone() for name, tensor in tensors.items()}

    reports = {}
    with zswarm.Swarm(address, name=f"peer-{rank}") as swarm:
        for compression in ALLOWED_ERROR:
            for name, tensor in tensors.items():
                tensor.copy_(changed(pretrained[name], rank))
            with zswarm.Averager(
                swarm,
                tensors,
                prefix=f"distilgpt2-{compression}",
                min_group_size=PEERS,
                compression=compression,
            ) as averager:
                averager.step(timeout=300)

            digest = hashlib.sha256()
            for tensor in tensors.values():
                digest.update(tensor.detach().numpy())
            # If the digests are equal, one peer's error is everyone's.
            error = largest_error(tensors, pretrained) if rank == 0 else None
            reports[compression] = digest.hexdigest(), error
    return reports


def main():
    spawn = multiprocessing.get_context("spawn")
    with zswarm.Swarm() as meeting_point, ProcessPoolExecutor(PEERS, spawn) as pool:
        print(f"{PEERS} peers meet at {meeting_point.address}", flush=True)
        reports = list(pool.map(run_peer, range(PEERS), [meeting_point.address] * PEERS))

    for compression, allowed in ALLOWED_ERROR.items():
        digest, error = reports[0][compression]
        if any(report[compression][0] != digest for report in reports):
            raise SystemExit(f"{compression}: the peers hold different weights.")
        if not error <= allowed:
            raise SystemExit(f"{compression}: off the mean by {error:.1e}, over {allowed:.1e}.")
        print(
            f"{compression}: all {PEERS} are bit-identical (sha256 {digest[:12]}), "
            f"within {error:.1e} of the mean; {allowed:.1e} is allowed"
        )


if __name__ == "__main__":
    main()
