import csv

import lightning
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

import zswarm
from tests.optim import kit
from zswarm.integrations.lightning import SwarmCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Module(lightning.LightningModule):
    """An epoch has two batches, and a global step takes three."""

    def __init__(self, swarm):
        super().__init__()
        self.swarm, self.net, self.batches = swarm, kit.network(), 0

    def training_step(self, batch):
        self.batches += 1
        self.log("batches", float(self.batches))
        return kit.loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("validated", float(self.batches))

    def configure_optimizers(self):
        self.opt = kit.adam(self.parameters())
        if self.swarm is not None:
            options = {"target_batch_size": 12, "batch_size_per_step": 4, "model": self}
            self.opt = zswarm.Optimizer(self.swarm, self.opt, run_id="run", **options)
        return self.opt


def fit(swarm, folder, max_steps=5, resume=None, module=None, **settings):
    module, data = (
        module or Module(swarm),
        DataLoader(TensorDataset(*kit.batch(0, 8)), batch_size=4),
    )
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=-1,
        callbacks=[SwarmCallback(max_steps, save_every=2)],
        default_root_dir=folder,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    ).fit(module, data, data, ckpt_path=resume)
    return module


def saved(folder):
    return sorted(path.stem for path in folder.glob("*.ckpt"))


def test_it_stops_saves_and_logs_by_global_step(yard, tmp_path):
    module = fit(yard.swarm(), tmp_path)
    assert (module.opt.local_epoch, module.batches) == (5, 15)
    assert saved(tmp_path) == ["step-2", "step-4", "step-5"]
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    for name in ("batches", "validated"):
        logged = [(int(row["step"]), float(row[name]) // 3) for row in rows if row[name]]
        assert len(logged) >= 7 and all(step == due for step, due in logged)


def test_a_stopped_run_resumes_from_a_checkpoint(yard, tmp_path):
    whole = fit(yard.swarm(), tmp_path / "a")
    resumed = fit(yard.swarm(alone=True), tmp_path / "b", resume=tmp_path / "a/step-2.ckpt")
    assert (resumed.opt.local_epoch, resumed.batches) == (5, 9)
    assert saved(tmp_path / "b") == ["step-4", "step-5"]
    kit.assert_same(whole, resumed)


def test_a_release_below_the_floor_is_warned_of(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.warns(UserWarning, match="supports 2.5.2 and later"):
        SwarmCallback(1)


def test_a_late_joiner_counts_from_the_runs_step(yard, tmp_path):
    first = fit(yard.swarm(), tmp_path / "a", max_steps=3)
    late = fit(yard.swarm(), tmp_path / "b")
    assert (late.opt.local_epoch, late.batches) == (5, 6)
    assert saved(tmp_path / "b") == ["step-4", "step-5"]
    assert first.batches == 9


@pytest.mark.parametrize(
    ("settings", "told"),
    [({"gradient_clip_val": 0.5}, "max_grad_norm=0.5"), ({}, "must return a zswarm")],
)
def test_a_set_up_that_would_train_wrongly_is_refused(yard, tmp_path, settings, told):
    with pytest.raises(zswarm.ConfigError, match=told):
        fit(yard.swarm() if settings else None, tmp_path, **settings)


def test_the_trainers_own_max_steps_is_refused(yard):
    trainer = lightning.Trainer(max_steps=5, callbacks=[SwarmCallback(5)], barebones=True)
    with pytest.raises(zswarm.ConfigError, match="only this peer's batches"):
        trainer.fit(Module(yard.swarm()), DataLoader(TensorDataset(*kit.batch(0, 8))))


def test_a_second_fit_goes_on_with_the_first_ones_optimizer_and_refuses_another(yard, tmp_path):
    module = fit(yard.swarm(), tmp_path, max_steps=2)
    first = module.opt
    with pytest.raises(zswarm.ConfigError, match="already"):
        fit(None, tmp_path, module=module)
    module.configure_optimizers = lambda: first
    fit(None, tmp_path, module=module)
    assert (first.local_epoch, module.batches) == (5, 15)
    kit.assert_same(module, fit(yard.swarm(alone=True), tmp_path))


def test_a_second_fit_after_a_close_joins_the_run_again(yard, tmp_path):
    module = fit(yard.swarm(), tmp_path, max_steps=2)
    fit(yard.swarm(), tmp_path, max_steps=3)
    module.opt.close()
    fit(None, tmp_path, module=module)
    assert (module.opt.local_epoch, module.batches) == (5, 12)


def test_settings_reach_the_optimizer_through_lightnings_wrapper(yard, tmp_path):
    class Setting(Module):
        def training_step(self, batch):
            wrapper = self.optimizers()
            wrapper.batch_size_per_step, wrapper.allow_state_sharing = 6, False
            wrapper.scheduler = wrapper.scheduler or ExponentialLR(wrapper.wrapped, 0.5)
            return super().training_step(batch)

    module = fit(None, tmp_path, max_steps=2, module=Setting(yard.swarm()))
    assert (module.batches, module.opt.allow_state_sharing) == (4, False)
    assert module.opt.param_groups[0]["lr"] == 0.01 / 4


def test_a_checkpoint_loaded_to_validate_is_not_served_as_the_runs_latest(yard, tmp_path):
    module = fit(yard.swarm(), tmp_path)
    data = DataLoader(TensorDataset(*kit.batch(0, 8)))
    lightning.Trainer(barebones=True).validate(module, data, ckpt_path=tmp_path / "step-2.ckpt")
    with pytest.raises(zswarm.NoDonorError, match="has replaced the run's weights"):
        yard.peer(Module(None), kit.adam, target_batch_size=12, timeout=1)
