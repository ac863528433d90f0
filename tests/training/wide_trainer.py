"""A `Trainer` whose matrices are large enough for torch to split them among its threads."""

import torch
from torch import nn

from tests.training.trainer import Trainer


class WideTrainer(Trainer):
    def widen(self, threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(6, 320), nn.Tanh(), nn.Linear(320, 323), nn.Tanh(), nn.Linear(323, 2)
        )
