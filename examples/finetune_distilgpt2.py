"""Two peers fine-tune distilgpt2 on Python source, and a third joins late. Needs 12 GB of memory.

python examples/finetune_distilgpt2.py
"""

import argparse
import hashlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zswarm

from corpora import language_loss, python_source

NAMES = ("first", "second", "late")
BATCH, LENGTH, JOIN_AT = 2, 32, 2


def run_peer(name, address, model_name, steps):
    torch.set_num_threads(max(1, torch.get_num_threads() // len(NAMES)))
    model = AutoModelForCausalLM.from_pretrained(model_name).train()
    rows, held_out = python_source(AutoTokenizer.from_pretrained(model_name), LENGTH)
    seen = {"before": language_loss(model, held_out[:32]) if name == "first" else None}
    with zswarm.Swarm(address, name=name) as swarm:
        torch.manual_seed(swarm.seed)  # so that peers draw different batches
        swarm.wait_for_peers(len(NAMES), timeout=600)
        while name == "late" and (swarm.get("step") or 0) < JOIN_AT:
            time.sleep(0.05)
        opt = zswarm.Optimizer(
            swarm,
            torch.optim.AdamW(model.parameters(), lr=1e-4),
            run_id="distilgpt2",
            target_batch_size=2 * BATCH,
            model=model,
            max_grad_norm=1.0,
            min_group_size=2,
            patience=60,  # a step waits for every peer's batch
        )
        seen["joined"], contributors = opt.local_epoch, []
        print(f"{name} has joined at step {opt.local_epoch}", flush=True)
        while opt.local_epoch < steps or len(contributors) < len(NAMES):
            batch = rows[torch.randint(len(rows), (BATCH,))]
            opt.zero_grad()
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            opt.step(batch_size=BATCH)
            opt.report(loss=loss)
            weights = opt.last_round.weights if opt.last_round else {}
            contributors = sorted(swarm.label(peer) for peer in weights if weights[peer])
            if name == "first":
                swarm.store("step", opt.local_epoch)
                print(f"step {opt.local_epoch}: {', '.join(contributors)}", flush=True)

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy())
    after = language_loss(model, held_out[:32]) if name == "late" else None
    return {**seen, "step": opt.local_epoch, "digest": digest.hexdigest(), "after": after}


def judge(first, second, late):
    if not first["digest"] == second["digest"] == late["digest"]:
        raise SystemExit("The peers hold different weights.")
    print(f"All three hold the same weights at step {late['step']}.")
    print(f"held-out loss {first['before']:.3f} before, {late['after']:.3f} after")
    if not late["after"] < first["before"]:
        raise SystemExit("The held-out loss did not fall.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=8, help="at least so many global steps")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with zswarm.Swarm(role="node") as node, ProcessPoolExecutor(len(NAMES), spawn) as pool:
        peers = [pool.submit(run_peer, n, node.address, args.model, args.steps) for n in NAMES]
        try:
            for peer in as_completed(peers):
                peer.result()
        except BaseException:  # the others would wait for this peer
            for process in multiprocessing.active_children():
                process.kill()
            raise
    judge(*(peer.result() for peer in peers))


if __name__ == "__main__":
    main()
