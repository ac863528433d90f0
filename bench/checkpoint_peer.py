"""A trainer that saves in two ways, and times both. This actor runs in a worker process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.training_peers import ZswarmTrainer


class SavingTrainer(ZswarmTrainer):
    def __init__(self, folder: str, **place: Any) -> None:
        super().__init__(**place)
        self._folder, self._file = folder, os.path.join(folder, "by-hand.pt")
        self._seconds: dict[str, list[float]] = {"copy": [], "writer": [], "blocking": []}

    def start(self, save_at: int, **options: Any) -> None:
        """It also saves by hand, `save_at` global steps after each background checkpoint."""
        super().start(checkpoint_dir=self._folder, **options)
        self._next_save, self._every = save_at, options["checkpoint_every"]
        saver = self.opt._driver._checkpointer
        saver._copy = self._timed("copy", saver._copy, time.monotonic)
        saver._write = self._timed("writer", saver._write, time.thread_time)

    def extras(self) -> dict[str, float]:
        if self.opt.local_epoch >= self._next_save:
            self._next_save += self._every
            self._timed("blocking", self._save_by_hand, time.monotonic)()
        return super().extras()

    def costs(self) -> dict[str, Any]:
        self.opt.close()
        return {**self._seconds, "bytes": os.path.getsize(self._file)}

    def _save_by_hand(self) -> None:
        with open(self._file, "wb") as file:
            torch.save(self.opt.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def _timed(
        self, name: str, work: Callable[..., Any], clock: Callable[[], float]
    ) -> Callable[..., Any]:
        def timed(*given: Any, **named: Any) -> Any:
            began = clock()
            result = work(*given, **named)
            self._seconds[name].append(clock() - began)
            return result

        return timed
