"""The examples' data. None of it is downloaded."""

import gzip
import sysconfig
from pathlib import Path

import numpy as np
import torch

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(folder, part):
    """The 28x28 byte images and the labels of the part "train" or "t10k"."""

    def read(name, header):
        path = Path(folder, f"{part}-{name}-ubyte.gz")
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or give --data a "
                "folder with Fashion-MNIST's four .gz files."
            )
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header:])

    return read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8).long()


def scaled(images):
    return images / 127.5 - 1


def endless_batches(images, labels, size):
    """One shuffled pass after another, in an order that follows from torch's seed."""
    while True:
        for chosen in torch.randperm(len(images))[: len(images) // size * size].split(size):
            yield scaled(images[chosen]), labels[chosen]


def python_source(tokenizer, length):
    """Rows of `length` tokens from the standard library: to train on, and from held-out files."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [path.read_text("utf-8", "replace")[1000:3000] for path in paths]

    def rows(part):
        tokens = torch.tensor(tokenizer("".join(part), verbose=False)["input_ids"])
        whole = tokens[: len(tokens) // length * length].view(-1, length)
        return whole[torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))]

    return rows(text for i, text in enumerate(texts) if i % 10), rows(texts[::10])


@torch.no_grad()
def language_loss(model, rows):
    rows, training = rows.to(model.device), model.training
    loss = model.eval()(input_ids=rows, labels=rows).loss.item()
    model.train(training)
    return loss
