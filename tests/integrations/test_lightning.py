import csv

import lightning
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

import zswarm
from tests.optim import kit
from tests.waiting import until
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


def fit_epochs(swarm, folder, resume=None, stop_at=None, module=None, **settings):
    """Three epochs of 24 samples, in six global steps."""

    class Stop(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop |= module.opt.local_epoch == stop_at

    module, data = module or Module(swarm), DataLoader(TensorDataset(*kit.batch(0, 24)), 4, True)
    callbacks = [SwarmCallback(save_every=1, dirpath=folder), Stop()]
    settings = {"max_epochs": 3, "accelerator": "cpu", "barebones": True, **settings}
    trainer = lightning.Trainer(callbacks=callbacks, **settings)
    trainer.fit(module, data, ckpt_path=resume)
    return module, trainer


def test_epochs_go_on_from_a_checkpoint_or_another_peer_in_mid_epoch(yard, tmp_path):
    whole, _ = fit_epochs(yard.swarm(alone=True), tmp_path / "a")
    resumed, _ = fit_epochs(yard.swarm(alone=True), tmp_path / "b", tmp_path / "a/step-3.ckpt")
    assert (whole.batches, resumed.batches) == (18, 9)
    yard.close()
    first, _ = fit_epochs(yard.swarm(), tmp_path / "c", stop_at=3)
    late, trainer = fit_epochs(yard.swarm(), tmp_path / "d")
    assert (first.batches, trainer.current_epoch) == (9, 3)
    assert [(m.opt.finished, m.opt.total_samples) for m in (whole, resumed, late)] == [
        (True, 72)
    ] * 3
    kit.assert_same(whole, resumed)
    after_the_end, _ = fit_epochs(yard.swarm(), tmp_path / "e")
    assert after_the_end.batches == 0
    kit.assert_same(late, after_the_end)


def test_a_peer_that_validates_while_the_run_ends_validates_and_saves_the_final_model(
    yard, tmp_path
):
    data, validated = TensorDataset(*kit.batch(0, 24)), []

    class Slow(Module):
        def validation_step(self, batch):
            super().validation_step(batch)
            validated.append((self.current_epoch, self.opt.finished))
            if len(validated) == 1:
                self.others = [yard.peer(Module(None), kit.adam, target_batch_size=12)]
                kit.together(lambda: kit.finish_the_data(*self.others, data, epochs=3))
                until(lambda: kit.Trainer(self.swarm, self, self.opt).run.tip.finished)

    module, logger = Slow(yard.swarm()), CSVLogger(tmp_path)
    settings = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    callbacks = [SwarmCallback(save_every=100, dirpath=tmp_path)]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, logger=logger, **settings)
    trainer.fit(module, DataLoader(data, 4, shuffle=True), DataLoader(data, 24))
    assert validated == [(0, False), (2, True)]
    assert saved(tmp_path) == [f"step-{module.opt.local_epoch}"] and trainer.current_epoch == 3
    kit.assert_same(module, module.others[0].model)


def test_a_schedule_may_ask_for_the_estimated_steps(yard, tmp_path):
    class Asking(Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 18
            return super().configure_optimizers()

    module, _ = fit_epochs(None, tmp_path, module=Asking(yard.swarm()))
    assert (module.opt.finished, module.opt.total_samples) == (True, 72)


@pytest.mark.parametrize("max_epochs", [-1, 3])
def test_the_trainers_max_steps_counts_global_steps(yard, tmp_path, max_epochs):
    module, trainer = fit_epochs(yard.swarm(), tmp_path, max_steps=4, max_epochs=max_epochs)
    assert (module.opt.finished, module.batches, trainer.max_steps) == (True, 12, 4)


def test_min_epochs_does_not_keep_a_finished_run_in_its_loop(yard, tmp_path):
    class Bounded(Module):
        passes = 0

        def on_train_epoch_start(self):
            self.passes += 1
            assert self.passes < 10

    module = Bounded(yard.swarm())
    _, trainer = fit_epochs(None, tmp_path, module=module, max_steps=1, min_epochs=3, min_steps=50)
    assert (module.opt.finished, module.batches) == (True, 3)
    assert (trainer.min_epochs, trainer.min_steps) == (3, 50)


def test_a_limit_on_an_epochs_batches_is_refused(yard, tmp_path):
    with pytest.raises(zswarm.ConfigError, match="leave out limit_train_batches"):
        fit_epochs(yard.swarm(), tmp_path, limit_train_batches=2)


def test_max_steps_in_both_places_is_refused(yard):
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
