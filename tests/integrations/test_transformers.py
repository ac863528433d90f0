import copy
import dataclasses
import pathlib

import pytest
import torch
from transformers import SchedulerType, Trainer, TrainerCallback, TrainingArguments

import zswarm
from tests.optim import kit
from zswarm.integrations.transformers import SwarmCallback

pytestmark = pytest.mark.filterwarnings("error:zswarm steps this scheduler")

MANUAL = pathlib.Path(__file__).parents[2] / "docs" / "ecosystem.md"


class Model(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.net, self.losses = kit.network(seed), []

    def forward(self, x, labels):
        loss = kit.loss_of(self.net, (x, labels))
        if self.training:
            self.losses.append(loss.item())
        return {"loss": loss}


class Reporter(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, dict(logs)))

    def of(self, name):
        return {step: logs[name] for step, logs in self.logs if name in logs}


def rows(count):
    return [{"x": x, "labels": y} for x, y in zip(*kit.batch(0, count), strict=True)]


def make_trainer(swarm, folder, kind=zswarm.Optimizer, options=None, **settings):
    """An epoch has two batches, and a global step takes three."""
    model = Model(swarm.seed)
    options = options or {"target_batch_size": 12}
    opt = kind(swarm, kit.adam(model.parameters()), run_id="run", model=model, **options)
    data = rows(8)
    defaults = {"max_steps": 6, "max_grad_norm": 0, "per_device_train_batch_size": 4}
    args = TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, report_to="none", **{**defaults, **settings}
    )
    reporter = Reporter()
    trainer = Trainer(
        model,
        args,
        train_dataset=data,
        eval_dataset=data,
        optimizers=(opt, None),
        callbacks=[reporter],
    )
    return trainer, opt, reporter


def saved(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.iterdir())


def test_it_stops_saves_evaluates_and_logs_by_global_step(yard, tmp_path):
    trainer, opt, reporter = make_trainer(
        yard.swarm(), tmp_path, logging_steps=2, save_steps=4, eval_strategy="steps", eval_steps=3
    )
    SwarmCallback.attach(trainer)
    metrics = trainer.train().metrics
    batches = torch.tensor(trainer.model.losses)
    assert (opt.finished, opt.local_epoch, len(batches)) == (True, 6, 18)
    assert saved(tmp_path) == [4, 6]
    assert list(reporter.of("eval_loss")) == [3, 6]
    means = dict(zip([2, 4, 6], batches.view(3, 6).mean(1).tolist(), strict=True))
    assert reporter.of("loss") == pytest.approx(means, rel=1e-4)
    assert metrics["train_loss"] == pytest.approx(batches.mean().item(), rel=1e-4)
    rates = {step: 0.01 * (1 - step / 6) for step in means}
    assert reporter.of("learning_rate") == pytest.approx(rates)


def test_diloco_gets_a_schedule_that_spans_its_local_steps(yard, tmp_path):
    trainer, opt, reporter = make_trainer(
        yard.swarm(), tmp_path, zswarm.DiLoCo, {"sync_every": 5}, logging_steps=3, max_grad_norm=1
    )
    SwarmCallback.attach(trainer)
    trainer.train()
    assert (opt.local_epoch, len(trainer.model.losses)) == (6, 30)
    assert reporter.of("learning_rate") == pytest.approx({3: 0.005, 6: 0})


def test_a_stream_is_read_on_or_an_older_release_is_warned_of(yard, tmp_path, recwarn):
    starts = []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            starts.append(None)
            return ({"x": x, "labels": y} for x, y in zip(*kit.batch(0, 200), strict=True))

    trainer, opt, _ = make_trainer(yard.swarm(), tmp_path)
    trainer.train_dataset = Stream()
    SwarmCallback.attach(trainer)
    trainer.train()
    assert opt.local_epoch == 6
    assert (len(starts) > 1) == any("upgrade transformers" in str(w.message) for w in recwarn)


def test_a_stopped_run_resumes_from_the_trainers_checkpoint(yard, tmp_path):
    first, _, _ = make_trainer(yard.swarm(), tmp_path, save_steps=4, logging_steps=1)
    SwarmCallback.attach(first)
    first.train()
    second, opt, reporter = make_trainer(yard.swarm(alone=True), tmp_path, logging_steps=1)
    SwarmCallback.attach(second)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert (opt.local_epoch, len(second.model.losses)) == (6, 6)
    assert reporter.of("learning_rate") == pytest.approx({5: 0.01 / 6, 6: 0})


def test_a_peer_that_jumps_over_a_due_step_saves_and_logs_its_own_mean_loss(yard, tmp_path):
    trainer, opt, reporter = make_trainer(yard.swarm(), tmp_path, save_steps=2, logging_steps=2)
    SwarmCallback.attach(trainer)
    model = Model()
    options = {"run_id": "run", "target_batch_size": 12, "model": model}
    ahead = zswarm.Optimizer(yard.swarm(alone=True), kit.adam(model.parameters()), **options)
    for _ in range(3):
        model(*kit.batch(1, 12))["loss"].backward()
        ahead.step(batch_size=12)

    class Jump(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            if opt.local_epoch == 0:
                opt.load_state_dict(ahead.state_dict())

    trainer.add_callback(Jump())
    trainer.train()
    assert saved(tmp_path) == [3, 4, 6]
    assert reporter.of("loss")[3] == pytest.approx(trainer.model.losses[0], abs=2e-4)  # 4.x rounds


def by_epochs(swarm, folder, kind=zswarm.Optimizer, options=None, **settings):
    """Two epochs of 24 samples."""
    settings = {"max_steps": -1, "num_train_epochs": 2, "logging_steps": 1, **settings}
    trainer, opt, reporter = make_trainer(swarm, folder, kind, options, **settings)
    trainer.train_dataset = rows(24)
    SwarmCallback.attach(trainer)
    return trainer, opt, reporter


def test_epochs_equal_the_plain_trainers_schedule_included(yard, tmp_path, caplog):
    settings = {"warmup_steps": 1, "num_train_epochs": 1.5, "train_sampling_strategy": "sequential"}
    if not hasattr(TrainingArguments, "train_sampling_strategy"):
        pytest.skip("this release of transformers always shuffles")
    trainer, opt, reporter = by_epochs(yard.swarm(), tmp_path, **settings)
    args = dataclasses.replace(trainer.args, per_device_train_batch_size=12)
    twin = copy.deepcopy(trainer.model)
    optimizers = kit.adam(twin.parameters()), None
    Trainer(twin, args, train_dataset=rows(24), optimizers=optimizers).train()
    trainer.train()
    assert (opt.finished, opt.total_samples, trainer.state.epoch) == (True, 36, 1.5)
    assert reporter.of("learning_rate") == pytest.approx({1: 0, 2: 0.01, 3: 0.005})
    kit.assert_same(twin, trainer.model, atol=1e-5)
    assert [record for record in caplog.records if record.name.startswith("zswarm")] == []


@pytest.mark.parametrize(
    ("kind", "options"),
    [(zswarm.Optimizer, {"target_batch_size": 5}), (zswarm.DiLoCo, {"sync_every": 2})],
)
def test_the_schedule_ends_with_the_data_however_many_steps_that_takes(
    yard, tmp_path, kind, options
):
    trainer, opt, _ = by_epochs(yard.swarm(), tmp_path, kind, options)
    rates = []
    opt.wrapped.register_step_pre_hook(lambda inner, *_: rates.append(inner.param_groups[0]["lr"]))
    trainer.train()
    assert (opt.local_epoch, trainer.state.max_steps, saved(tmp_path)) == (6, 6, [6])
    assert len(rates) >= 6
    assert rates == pytest.approx(
        [0.01 * (1 - i / len(rates)) for i in range(len(rates))], abs=4e-4
    )


@pytest.mark.parametrize("way", ["checkpoint_dir", "resume_from_checkpoint"])
def test_a_run_resumes_in_mid_epoch_and_a_finished_one_trains_no_more(yard, tmp_path, way):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 1

    def train(resume=None, stop=False, name="parts"):
        options = {"target_batch_size": 12}
        if way == "checkpoint_dir":
            options["checkpoint_dir"], resume = tmp_path / f"{name}-run", None
        swarm = yard.swarm(alone=True)
        trainer, opt, _ = by_epochs(swarm, tmp_path / name, options=options, save_steps=1)
        if not opt.local_epoch:
            trainer.model.load_state_dict(Model().state_dict())
        if stop:
            trainer.add_callback(Stop())
        trainer.train(resume_from_checkpoint=resume)
        opt.close()
        return trainer.model

    whole = train(name="whole")
    parts = [train(stop=True), train(resume=True), train(resume=True)]
    assert [len(model.losses) for model in parts] == [3, 9, 0]
    kit.assert_same(whole, parts[1], parts[2])


def test_a_peer_that_evaluates_while_the_run_ends_evaluates_and_saves_the_final_model(
    yard, tmp_path
):
    trainer, opt, reporter = by_epochs(yard.swarm(), tmp_path, eval_strategy="epoch")
    other = yard.peer(Model(), kit.adam, target_batch_size=12)

    class Slow(TrainerCallback):
        def on_evaluate(self, *_, **__):
            if not other.opt.finished:
                kit.together(lambda: kit.finish_the_data(other, trainer.train_dataset, epochs=2))

    trainer.add_callback(Slow())
    trainer.train()
    assert list(reporter.of("eval_loss")) == [2, opt.local_epoch]
    assert (opt.total_samples, saved(tmp_path)) == (48, [opt.local_epoch])
    kit.assert_same(trainer.model, other.model)


def test_max_steps_is_the_runs_end_and_may_have_exact_epochs(yard, tmp_path):
    trainer, opt, _ = make_trainer(yard.swarm(), tmp_path)
    SwarmCallback.attach(trainer, exact_epochs=True)
    trainer.train()
    assert (opt.finished, opt.local_epoch, trainer.state.epoch) == (True, 6, 9)


@pytest.mark.parametrize(
    ("settings", "told"),
    [({"max_grad_norm": 1.0}, "max_grad_norm=1 to zswarm"), ({"max_steps": -1}, "set max_steps")],
)
def test_settings_that_count_one_peer_only_are_refused(yard, tmp_path, settings, told):
    trainer, _, _ = make_trainer(yard.swarm(), tmp_path, **settings)
    with pytest.raises(zswarm.ConfigError, match=told):
        SwarmCallback.attach(trainer, exact_epochs=False)


def test_a_trainer_without_a_zswarm_optimizer_is_refused(tmp_path):
    trainer = Trainer(Model(), TrainingArguments(str(tmp_path), report_to="none"))
    with pytest.raises(zswarm.ConfigError, match="no zswarm optimizer"):
        SwarmCallback.attach(trainer)


def test_a_release_that_cannot_lift_its_limit_on_batches_is_refused(yard, tmp_path, monkeypatch):
    trainer, _, _ = make_trainer(yard.swarm(), tmp_path)
    monkeypatch.delattr(Trainer, "set_initial_training_values")
    with pytest.raises(zswarm.ConfigError, match="too old"):
        SwarmCallback.attach(trainer)


def test_the_manuals_recipe_runs_clean_with_the_trainers_own_optimizer(
    yard, tmp_path, monkeypatch, recwarn, caplog
):
    recipe = MANUAL.read_text().partition("## The transformers Trainer")[2].split("```")[1]
    monkeypatch.chdir(tmp_path)
    names = {"zswarm": zswarm, "Trainer": Trainer, "TrainingArguments": TrainingArguments}
    names |= {"swarm": yard.swarm(), "model": Model(), "data": rows(64), "held_out": rows(4)}
    exec(recipe.removeprefix("python"), names)
    logged = names["trainer"].state.log_history
    assert [(log["step"], log["epoch"]) for log in logged if "eval_loss" in log] == [(2, 1), (4, 2)]
    assert names["opt"].param_groups[0]["initial_lr"] == names["args"].learning_rate
    assert [str(w.message) for w in recwarn if "pin_memory" not in str(w.message)] == []
    assert [record for record in caplog.records if record.name.startswith("zswarm")] == []


def test_a_short_last_batch_is_weighed_by_its_true_size(yard, tmp_path):
    trainer, opt, _ = make_trainer(yard.swarm(), tmp_path, options={"target_batch_size": 5})
    trainer.args.lr_scheduler_type, trainer.train_dataset = "constant", rows(5)
    twin = kit.network()
    twin.load_state_dict(trainer.model.net.state_dict())
    plain = kit.adam(twin.parameters())
    for _ in range(6):
        kit.plain_step(twin, plain, kit.batch(0, 5))
    SwarmCallback.attach(trainer)
    trainer.train()
    assert (opt.total_samples, opt.batch_size_per_step) == (30, 4)
    kit.assert_same(twin, trainer.model.net, atol=1e-5)


def test_a_batch_size_in_tokens_is_scaled_for_a_short_accumulation(yard, tmp_path):
    options = {"target_batch_size": 110, "batch_size_per_step": 80}
    trainer, opt, _ = make_trainer(
        yard.swarm(), tmp_path, options=options, gradient_accumulation_steps=2
    )
    trainer.train_dataset = rows(11)
    SwarmCallback.attach(trainer)
    trainer.train()
    assert opt.total_samples == 6 * 110


@pytest.mark.parametrize("name", [kind.value for kind in SchedulerType])
def test_each_schedule_is_the_trainers_own_or_is_refused_up_front(yard, tmp_path, name):
    extra = {"min_lr_rate": 0.1} if "min_lr" in name else {}
    extra = {"num_decay_steps": 2} if "decay" in name else extra
    settings = {"lr_scheduler_type": name, "lr_scheduler_kwargs": extra, "warmup_steps": 2}
    settings |= {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"}
    trainer, opt, reporter = make_trainer(yard.swarm(), tmp_path, **settings)
    if name in ("greedy", "reduce_lr_on_plateau"):
        with pytest.raises(zswarm.ConfigError, match=f"'{name}' goes by evaluations"):
            SwarmCallback.attach(trainer)
        assert opt.scheduler is opt.batch_size_per_step is None
        with pytest.raises(zswarm.ConfigError, match="needs 'metrics'"):
            opt.scheduler = trainer.create_scheduler(6, opt.wrapped)
        return
    plain = kit.adam(Model().parameters())
    own = Trainer(Model(), trainer.args, eval_dataset=rows(1)).create_scheduler(6, plain)
    rates = {}
    for step in range(1, 7):
        plain.step()
        own.step()
        rates[step] = own.get_last_lr()[0]
    SwarmCallback.attach(trainer)
    trainer.train()
    assert reporter.of("learning_rate") == pytest.approx(rates)


def test_a_schedule_that_the_trainer_has_made_already_is_stepped_by_zswarm_alone(yard, tmp_path):
    trainer, opt, reporter = make_trainer(yard.swarm(), tmp_path, logging_steps=3)
    trainer.create_optimizer_and_scheduler(6)
    SwarmCallback.attach(trainer)
    trainer.train()
    assert trainer.lr_scheduler is opt.scheduler
    assert reporter.of("learning_rate") == pytest.approx({3: 0.005, 6: 0})


def test_the_best_model_is_not_served_as_the_runs_latest(yard, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    trainer, _, _ = make_trainer(yard.swarm(), tmp_path, **settings)
    SwarmCallback.attach(trainer)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    with pytest.raises(zswarm.NoDonorError, match="has replaced the run's weights"):
        make_trainer(yard.swarm(), tmp_path, options={"target_batch_size": 12, "timeout": 1})


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [("model_init", Model, "pass model instead"), ("is_fsdp_enabled", True, "fully_shard")],
)
def test_a_trainer_that_would_replace_the_parameters_is_refused(yard, tmp_path, name, value, told):
    trainer, _, _ = make_trainer(yard.swarm(), tmp_path)
    setattr(trainer, name, value)
    with pytest.raises(zswarm.ConfigError, match=told):
        SwarmCallback.attach(trainer)
