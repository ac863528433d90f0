"""The demo's language model, and its text: the source of the standard library, byte by byte."""

from __future__ import annotations

import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

from zswarm.errors import ZswarmError

CONTEXT = 48

_ALPHABET, _WIDTH, _LAYERS = 128, 96, 2
_HELD_OUT_EVERY = 20


def read_text() -> tuple[Tensor, Tensor]:
    """Return the samples to train on, and those of the files that are held out."""
    folder = Path(sysconfig.get_path("stdlib"))
    sources = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    if len(sources) < _HELD_OUT_EVERY:
        raise ZswarmError(f"the demo trains on the .py files in {folder}, which has too few")
    held_out = sources[::_HELD_OUT_EVERY]
    del sources[::_HELD_OUT_EVERY]
    return _windows(b"".join(sources)), _windows(b"".join(held_out))


def _windows(text: bytes) -> Tensor:
    """Rows of the text, each with one more byte than the model sees."""
    letters = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=_ALPHABET - 1)
    return letters.unfold(0, CONTEXT + 1, CONTEXT)


class LanguageModel(nn.Module):
    """A small causal transformer that predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(_ALPHABET, _WIDTH)
        self.places = nn.Embedding(CONTEXT, _WIDTH)
        for table in (self.letters, self.places):
            nn.init.normal_(table.weight, std=0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 4, 3 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _ALPHABET))

    def forward(self, letters: Tensor) -> Tensor:
        length = letters.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.letters(letters) + self.places.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        windows = windows.long()
        logits = self(windows[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def write(self, prompt: str, length: int) -> str:
        """Continue the prompt by `length` bytes. Equal weights give equal text."""
        letters, generator = list(prompt.encode()), torch.Generator().manual_seed(0)
        for _ in range(length):
            logits = self(torch.tensor([letters[-CONTEXT:]]))[0, -1]
            letters.append(
                int(torch.multinomial((logits / 0.6).softmax(0), 1, generator=generator))
            )
        return bytes(letters).decode("ascii")
