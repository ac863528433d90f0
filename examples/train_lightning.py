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

BATCH, GLOBAL_BATCH = 32, 128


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
        steps = self.args.steps or self.args.epochs * len(data) // GLOBAL_BATCH
        return zswarm.Optimizer(
            self.swarm,
            adam,
            run_id="lightning",
            target_batch_size=GLOBAL_BATCH,
            model=self,
            scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=steps),
            min_group_size=self.args.min_peers,
        )


args = flags.parser(__doc__, epochs=2, images=True).parse_args()
data = TensorDataset(*fashion_mnist(args.data, "train"))
with flags.join(args) as swarm:
    trainer = lightning.Trainer(
        max_epochs=args.epochs,  # each sample counts so often, on whichever peer
        max_steps=args.steps or -1,  # global steps
        callbacks=[SwarmCallback(save_every=250, dirpath=args.output)],
        enable_checkpointing=False,
        logger=CSVLogger(args.output),
        log_every_n_steps=10,
    )
    trainer.fit(Classifier(swarm, args), DataLoader(data, BATCH, shuffle=True))

print(f"{trainer.optimizers[0].total_samples} samples of {len(data)}")
