"""Fine-tunes distilgpt2 for exactly two epochs, through a night with no trainer. Needs 12 GB.

Two peers train in the evening, and two others in the morning. In between only `zswarm node --keep`
holds the run, and is itself restarted. `zswarm pull` then writes a file for plain transformers.

python examples/whole_run_distilgpt2.py
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

import zswarm

from corpora import language_loss, python_source

ZSWARM = [sys.executable, "-m", "zswarm"]
RUN_ID, EPOCHS, LENGTH, GLOBAL_BATCH = "distilgpt2", 2, 32, 8
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=1e-4),
    "sgd": partial(torch.optim.SGD, lr=0.02),
}


def load(name):
    """The model, the rows to train on, and held-out rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, *python_source(tokenizer, LENGTH)


def train(args, address, name, batch_size, joins_at=0, leaves_at=None):
    """One peer. It comes and goes when the run has reached these epochs."""
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    model, rows, _ = load(args.model)
    with zswarm.Swarm(address, name=name) as swarm:
        wait_until(lambda: (swarm.get("epoch") or 0) >= joins_at)
        opt = zswarm.Optimizer(
            swarm,
            OPTIMIZERS[args.optimizer](model.train().parameters()),
            model=model,
            run_id=RUN_ID,
            target_batch_size=GLOBAL_BATCH,
            max_grad_norm=1.0,
        )
        print(f"{name} joins at step {opt.local_epoch}", flush=True)
        loader = zswarm.DataLoader(opt, rows[: args.samples], batch_size, epochs=EPOCHS)
        for batch in loader:
            opt.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
            opt.step()
            swarm.store("epoch", loader.epoch, ttl=3600)
            if leaves_at is not None and loader.epoch >= leaves_at:
                # A real evening is long, and the keeper has some state of it. This one is not.
                wait_until(lambda: any(args.output.glob("kept/*.kept.pt")))
                break
        print(f"{name} leaves at step {opt.local_epoch}, epoch {loader.epoch:.2f}", flush=True)
    return opt.total_samples, checksums(model)


def checksums(model):
    return [zlib.crc32(parameter.detach().numpy()) for parameter in model.parameters()]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("another process of this example has failed")
        time.sleep(0.05)


@contextlib.contextmanager
def keeper(args):
    """Runs the node, and gives its address."""
    flags = ["--keep", RUN_ID, "--dir", args.output / "kept"]
    with subprocess.Popen([*ZSWARM, "node", *flags], stdout=subprocess.PIPE, text=True) as node:
        try:
            address, _, holding = (node.stdout.readline().strip() for _ in range(3))
            print(holding, flush=True)
            yield address
        finally:
            node.terminate()


def evaluate(args):
    """The held-out loss before and after, by transformers alone, and the file's weights."""
    first, _, held_out = load(args.model)
    first.config.save_pretrained(args.output)
    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
        args.output, output_loading_info=True
    )
    if any(report.values()) or tuned.lm_head.weight is not tuned.get_input_embeddings().weight:
        raise SystemExit(f"The file does not make the same kind of model: {report}")
    return (
        language_loss(first, held_out[:32]),
        language_loss(tuned, held_out[:32]),
        checksums(tuned),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--samples", type=int, default=100, help="the rows in an epoch")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--output", type=Path, default=Path("build/whole-run"), help="a new folder")
    args = parser.parse_args()
    if args.output.exists():
        raise SystemExit(
            f"{args.output} exists, and may hold a finished run. Choose a new --output."
        )

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def together(address, *peers):
            return [f.result() for f in [pool.submit(train, args, address, *p) for p in peers]]

        with keeper(args) as address:
            together(address, ("first", 4, 0, 0.5), ("second", 2, 0.1, 0.9))
        print("All trainers have stopped.", flush=True)
        with keeper(args) as address:
            third, fourth = together(address, ("third", 3), ("fourth", 4))
            output = args.output / "model.safetensors"
            subprocess.run([*ZSWARM, "pull", RUN_ID, "-o", output, "--peers", address], check=True)
        before, after, pulled = pool.submit(evaluate, args).result()

    if not third == fourth == (EPOCHS * args.samples, pulled):
        raise SystemExit(f"The weights differ, or the samples: {third[0]} and {fourth[0]}.")
    print(f"The file has the weights of both peers, after {third[0]} samples.")
    print(f"held-out loss {before:.3f} before, {after:.3f} after")
    if not after < before:
        raise SystemExit("The held-out loss did not fall.")


if __name__ == "__main__":
    main()
