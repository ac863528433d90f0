"""Lightning. Start it once for each peer.

python examples/train_lightning.py
python examples/train_lightning.py --peers ADDRESS
"""

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zswarm
from zswarm.integrations.lightning import SwarmCallback

import flags
from corpora import fashion_mnist, scaled

BATCH = 32


class Classifier(lightning.LightningModule):
    def __init__(self, swarm, args):
        super().__init__()
        self.swarm, self.args = swarm, args
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(scaled(images)), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), lr=3e-3)
        return zswarm.Optimizer(
            self.swarm,
            adam,
            run_id="lightning",
            target_batch_size=128,
            batch_size_per_step=BATCH,
            model=self,
            scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=self.args.steps),
            min_group_size=self.args.min_peers,
        )


args = flags.parser(__doc__, steps=1000, images=True).parse_args()
data = TensorDataset(*fashion_mnist(args.data, "train"))
with flags.join(args) as swarm:
    torch.manual_seed(swarm.seed)  # so that peers draw different batches
    trainer = lightning.Trainer(
        max_epochs=-1,
        callbacks=[SwarmCallback(args.steps, save_every=250, dirpath=args.output)],
        enable_checkpointing=False,
        logger=CSVLogger(args.output),
        log_every_n_steps=10,
    )
    trainer.fit(Classifier(swarm, args), DataLoader(data, BATCH, shuffle=True, drop_last=True))
