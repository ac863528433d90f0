"""A small transformer that predicts the next character of Python's standard library."""

from __future__ import annotations

import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

ALPHABET, LENGTH, HEADS = 128, 64, 4

_HELD_OUT_ROWS = 512


class Text:
    """The library's top-level modules. Every tenth is held out."""

    def __init__(self) -> None:
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        self._training = _characters([path for i, path in enumerate(paths) if i % 10])
        held_out = _characters(paths[::10]).unfold(0, LENGTH + 1, LENGTH)
        self.held_out = held_out[:: len(held_out) // _HELD_OUT_ROWS][:_HELD_OUT_ROWS].long()

    def batch(self, rows: int, *seeds: int) -> Tensor:
        """Rows of `LENGTH + 1` characters, from places that depend only on `seeds`."""
        starts = np.random.default_rng(seeds).integers(len(self._training) - LENGTH, size=rows)
        return self._training.unfold(0, LENGTH + 1, 1)[starts].long()


def _characters(paths: list[Path]) -> Tensor:
    codes = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    return torch.from_numpy(np.minimum(codes, ALPHABET - 1))


class LanguageModel(nn.Module):
    """Pre-norm blocks without biases. Positions come from a linear bias on attention (ALiBi)."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, ALPHABET, bias=False)
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        slopes = 4.0 ** -torch.arange(HEADS)[None, :, None, None]
        self._bias = (-slopes * distance).masked_fill(distance < 0, -torch.inf)

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss, in nats a character."""
        hidden = self.embedding(rows[:, :-1])
        for block in self.blocks:
            hidden = block(hidden, self._bias)
        logits = self.head(self.norm(hidden))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, bias=False)
        )
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.ReLU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # Written out, since torch's fused attention is several times slower on a CPU at this size.
        attended = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
