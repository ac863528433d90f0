"""A peer of each framework, in a worker process. Its model counts how often each sample is used."""

import os

import lightning
import torch
import transformers
from accelerate import Accelerator

import zswarm
from tests.optim.tally import Counter, Tally
from zswarm.integrations import lightning as for_lightning
from zswarm.integrations import transformers as for_transformers
from zswarm.integrations.accelerate import prepare_loader

LENGTH, EPOCHS = 203, 3


class Model(Tally):
    def forward(self, index):
        return {"loss": super().forward(index)}


class CountingPeer:
    def __init__(self, address, folder, method, **environment):
        os.environ.update(environment)
        self.swarm, self.folder, self.method = zswarm.Swarm(address), folder, method
        self.model, self.data = Model(LENGTH), [{"index": index} for index in range(LENGTH)]
        self.ranks, self.evaluated = int(environment.get("WORLD_SIZE", 1)), []

    def wrap(self):
        options = {"run_id": "run", "model": self.model, "min_group_size": 2}
        if self.method == "diloco":
            inner = torch.optim.SGD(self.model.parameters(), lr=1.0)
            self.opt = zswarm.DiLoCo(self.swarm, inner, sync_every=3, **options)
        else:
            inner = Counter(self.model.parameters())
            self.opt = zswarm.Optimizer(self.swarm, inner, target_batch_size=24, **options)
        return self.opt

    def result(self):
        self.opt.close()
        return {
            "counts": self.model.counts.tolist(),
            "samples": self.opt.total_samples,
            "finished": self.opt.finished,
            "step": self.opt.local_epoch,
            "evaluated": self.evaluated,
        }

    def trainer(self, batch, accumulate):
        args = transformers.TrainingArguments(
            self.folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulate,
            eval_strategy="epoch",
            max_grad_norm=0,
            seed=self.swarm.seed,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(
            self.model,
            args,
            train_dataset=self.data,
            eval_dataset=self.data[:4],
            optimizers=(self.wrap(), None),
        )
        for_transformers.SwarmCallback.attach(trainer)
        trainer.train()
        history = trainer.state.log_history
        self.evaluated = [int(logs["epoch"]) for logs in history if "eval_runtime" in logs]
        return self.result()

    def lightning(self, batch, accumulate):
        peer = self

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.tally = peer.model

            def training_step(self, batch):
                return self.tally(**batch)["loss"]

            def validation_step(self, batch):
                peer.evaluated.append(self.current_epoch + 1)

            def configure_optimizers(self):
                return peer.wrap()

        trainer = lightning.Trainer(
            max_epochs=EPOCHS,
            accumulate_grad_batches=accumulate,
            callbacks=[for_lightning.SwarmCallback(save_every=500, dirpath=self.folder)],
            accelerator="cpu",
            devices=self.ranks,
            strategy="ddp" if self.ranks > 1 else "auto",
            barebones=True,
        )
        loader = torch.utils.data.DataLoader
        trainer.fit(Module(), loader(self.data, batch, shuffle=True), loader(self.data[:2], 2))
        return self.result()

    def accelerate(self, batch, accumulate):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
        model, opt = accelerator.prepare(self.model, self.wrap())
        loader = zswarm.DataLoader(opt, self.data, batch, epochs=EPOCHS)
        for inputs in prepare_loader(accelerator, loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(**inputs)["loss"])
                opt.step()
                opt.zero_grad()
        return self.result()

    def close(self):
        self.swarm.close()
