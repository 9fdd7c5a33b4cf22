"""gradplan.lightning under a real Trainer, against the same Trainer without it."""

import copy
import os

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gradplan.lightning
from ranks import on_ranks
from small_models import Classifier, batch

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore:::pytorch_lightning",
    "ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning",
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning",
)
PACKAGES = {"lightning": L.pytorch, "pytorch_lightning": pytorch_lightning}


class Learner:
    """To be mixed with either package's LightningModule. What it puts in `seen` must be eager's too."""

    def __init__(self):
        super().__init__()
        self.net, self.seen = Classifier(), []

    def logits(self, x):
        return self.net.head(self.net.body(x))

    def gradient_norm(self):
        return sum(each.grad.square().sum() for each in self.parameters() if each.grad is not None)

    def training_step(self, batch, batch_idx):
        loss = self.net(*batch)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log_dict({"validation": self.net(*batch), "one": 1.0}, sync_dist=True)

    def test_step(self, batch):
        self.log("test", self.net(*batch))

    def predict_step(self, batch):
        return self.logits(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class OneCycle(Learner):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Plateau(Learner):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "validation"}]


class ReadsTheTrainer(Learner):
    def training_step(self, batch, batch_idx):
        assert type(batch_idx) is int
        loss = self.net(*batch) * (1 + self.current_epoch + batch_idx / 4)
        self.log_dict({"rate": self.optimizers().param_groups[0]["lr"], "loss": loss})
        self.seen.append(self.global_step)
        return loss


class ReadsItsLogs(Learner):
    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.trainer.callback_metrics["loss"].item())


class KeepsOutputs(Learner):
    def validation_step(self, batch, batch_idx):
        self.seen.append(self.logits(batch[0]))
        if batch_idx == 0:
            self.seen.append(self.net(*batch).item())


class SkipsBatches(Learner):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.net(*batch)


class Hooked(Learner):
    """Each hook notes what it sees, and some change it."""

    def note(self, name):
        self.seen.append({name: (self.gradient_norm(), self.net.head.weight.sum().detach())})

    def on_before_zero_grad(self, optimizer):
        self.note("on_before_zero_grad")
        self.net.head.bias.data.clamp_(-0.1, 0.1)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad()
        self.note("optimizer_zero_grad")

    def on_before_backward(self, loss):
        self.note("on_before_backward")

    def backward(self, loss):
        (2 * loss).backward()

    def on_after_backward(self):
        self.note("on_after_backward")
        self.log("norm", self.gradient_norm())

    def on_before_optimizer_step(self, optimizer):
        self.net.head.weight.grad.mul_(0.5)
        self.note("on_before_optimizer_step")

    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.05, "value")
        self.note("configure_gradient_clipping")

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + self.global_step)
        optimizer.step(closure)
        self.note("optimizer_step")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("on_train_batch_end")


class Manual(Learner):
    """Two optimizers take turns, as a GAN's do."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for name, optimizer in zip(("body", "head"), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            loss = self.net(*batch)
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            self.log(name, loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (self.net.body, self.net.head)]


class Measured(Learner):
    def __init__(self):
        super().__init__()
        self.accuracy, self.mean = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.MeanMetric(),
        )
        self.scores = torchmetrics.MetricCollection(
            [
                torchmetrics.F1Score("multiclass", num_classes=3),
                torchmetrics.AUROC("multiclass", num_classes=3),
            ]
        )

    def training_step(self, batch, batch_idx):
        logits = self.logits(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.mean(loss)
        self.log("mean", self.mean, on_epoch=True)
        self.mean(2 * loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self.logits(batch[0]), batch[1])
        self.log_dict(self.scores)


class Sequences(Learner):
    """Takes batches that are padded to their own longest row."""

    def logits(self, x):
        return super().logits(x.flatten(0, 1)).unflatten(0, x.shape[:2]).mean(1)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits(batch[0]), batch[1])

    validation_step = training_step


def sequences(lengths):
    batches = [batch(rows=2 * length, seed=seed) for seed, length in enumerate(lengths)]
    return DataLoader([(x.view(2, -1, 4), labels[:2]) for x, labels in batches], batch_size=None)


def rows(count=24):
    return DataLoader(TensorDataset(*batch(rows=count)), batch_size=6)


def no_callbacks(package):
    return []


def fit(kind, options, *, package="lightning", data=rows, callbacks=no_callbacks, resume=None, **settings):
    """Without `options` it runs in eager."""
    package = PACKAGES[package]
    compiling = [] if options is None else [gradplan.lightning.CompileSteps(**options)]
    defaults = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = package.Trainer(
        callbacks=[*compiling, *callbacks(package)],
        accelerator="cpu",
        enable_model_summary=False,
        **defaults | settings,
    )
    module = type(kind.__name__, (kind, package.LightningModule), {})()
    trainer.fit(module, data(), data(), ckpt_path=resume)
    return trainer


def results_of(trainer):
    module = trainer.lightning_module
    return {
        "steps": trainer.global_step,
        "metrics": dict(trainer.callback_metrics),
        "state": module.state_dict(),
        "gradients": [each.grad for each in module.parameters()],
        "optimizers": [each.state_dict() for each in trainer.optimizers],
        "seen": module.seen,
    }


def explain(trainer, name="training_step"):
    (callback,) = (each for each in trainer.callbacks if isinstance(each, gradplan.lightning.CompileSteps))
    return gradplan.explain(callback.steps[name])


def assert_compiled(report):
    """Only the first call on a path may run in eager."""
    assert all("path was new" in each.why for each in report.eager_causes), report
    assert report.compiled_calls >= report.calls / 2 > 0, report


def assert_matches_eager(kind, options=None, tolerance=1e-5, **settings):
    trainer = fit(kind, options or {}, **settings)
    expected = results_of(fit(kind, None, **settings))
    assert_close(results_of(trainer), expected, rtol=tolerance, atol=tolerance)
    return trainer


def averaging(package):
    return [package.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)]


def moving_average(package):
    return [package.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))]


def watching(package):
    class Watcher(package.Callback):
        def on_after_backward(self, trainer, module):
            self.log("watched", module.gradient_norm(), on_epoch=True)

    return [Watcher()]


BFLOAT16 = 2**-6  # two units in the last place
SET_UPS = {
    "plain": (Learner, {}),
    "short_last_batch": (Learner, {"data": lambda: rows(22)}),
    "clipped_one_cycle": (OneCycle, {"gradient_clip_val": 0.1}),
    "plateau": (Plateau, {"max_epochs": 3}),
    "weight_averaging": (Learner, {"callbacks": averaging, "max_epochs": 3}),
    "moving_average": (Learner, {"callbacks": moving_average}),
    "bf16_mixed": (Learner, {"precision": "bf16-mixed", "tolerance": BFLOAT16}),
    "bf16_true": (Learner, {"precision": "bf16-true", "tolerance": BFLOAT16}),
    "float64": (Learner, {"precision": "64-true", "tolerance": 1e-7}),
    "accumulation": (Learner, {"accumulate_grad_batches": 2, "max_epochs": 4}),
    "manual_optimization": (Manual, {}),
    "torchmetrics": (Measured, {"max_epochs": 4}),
    "reads_the_trainer": (ReadsTheTrainer, {}),
    "reads_its_logs": (ReadsItsLogs, {"max_epochs": 3}),
    "keeps_outputs": (KeepsOutputs, {}),
    "skips_batches": (SkipsBatches, {}),
    "hooks": (Hooked, {}),
    "hooks_with_accumulation": (Hooked, {"accumulate_grad_batches": 2, "max_epochs": 4}),
    "hooks_of_a_callback": (Learner, {"callbacks": watching}),
    "changing_lengths": (Sequences, {"data": lambda: sequences([3, 5, 3, 4]), "max_epochs": 3}),
}


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("name", SET_UPS)
def test_a_set_up_runs_compiled_and_matches_eager(name, package):
    kind, settings = SET_UPS[name]
    trainer = assert_matches_eager(kind, package=package, **settings)
    assert trainer.global_step >= 8
    assert_compiled(explain(trainer))
    assert_compiled(explain(trainer, "validation_step"))


def test_hooks_come_in_eagers_order():
    got, expected = (fit(Hooked, each, max_epochs=1).lightning_module.seen for each in ({}, None))
    assert [list(each) for each in got] == [list(each) for each in expected]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"memory_budget": "1MiB"}], ids=str)
def test_logging_costs_no_plans(options):
    trainer = assert_matches_eager(Learner, options)
    for name in "training_step", "validation_step":
        report = explain(trainer, name)
        assert (report.name, len(report.plans), report.eager_calls) == (name, 1, 0), report


def test_more_lengths_than_plans_do_not_end_the_run():
    with pytest.warns(UserWarning, match="new paths"):
        assert_matches_eager(Sequences, {"max_plans": 2}, data=lambda: sequences(range(2, 8)))


def test_monitors_and_checkpoints_work(tmp_path):
    def run(folder, options, **settings):
        return fit(
            Learner,
            options,
            callbacks=lambda package: [package.callbacks.LearningRateMonitor()],
            logger=L.pytorch.loggers.CSVLogger(tmp_path / folder),
            enable_checkpointing=True,
            enable_progress_bar=True,
            log_every_n_steps=1,
            **settings,
        )

    resume = {"max_epochs": 3, "resume": run("first", {}).checkpoint_callback.best_model_path}
    resumed = run("compiled", {}, **resume)
    assert_close(results_of(resumed), results_of(run("eager", None, max_epochs=3)))
    assert explain(resumed).compiled_calls == 4


def test_testing_and_prediction_are_compiled_and_the_trainer_is_left_as_it_was():
    trainers = fit(Learner, {}), fit(Learner, None)
    for method in "test", "predict":
        assert_close(*(getattr(each, method)(each.lightning_module, rows()) for each in trainers))
        assert explain(trainers[0], f"{method}_step").compiled_calls == 4
    assert vars(trainers[0].strategy).keys() == vars(trainers[1].strategy).keys()
    (callback,) = (each for each in trainers[0].callbacks if hasattr(each, "steps"))
    assert copy.deepcopy(callback).steps == {}


class WarmsUp(Learner):
    def training_step(self, batch, batch_idx):
        return self.net(*batch) * min(batch_idx / 2, 1)

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.net(*batch) * (1 if batch_idx < 2 else 0))


def test_a_step_may_branch_on_its_index():
    trainer = fit(WarmsUp, {})
    assert_close(results_of(trainer), results_of(fit(WarmsUp, None)))
    assert explain(trainer).compiled_calls >= 7


class Mistaken(Learner):
    def training_step(self, batch, batch_idx):
        return len(batch_idx)


def test_a_mistake_is_reported_as_in_eager():
    with pytest.raises(TypeError, match="object of type 'int' has no len"):
        fit(Mistaken, {})
    with pytest.raises(TypeError, match="did you mean 'max_plans'"):
        gradplan.lightning.CompileSteps(max_plan=2)


ON_TWO_DEVICES = {
    "plain": (Learner, {"gradient_clip_val": 0.1}),
    "other_package": (Learner, {"package": "pytorch_lightning"}),
    "accumulation": (Hooked, {"accumulate_grad_batches": 2, "max_epochs": 4}),
    "torchmetrics": (Measured, {"max_epochs": 4}),
    "manual_optimization": (Manual, {"strategy": "ddp_find_unused_parameters_true"}),
}


def fit_on_a_rank(rank):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    for name, (kind, settings) in ON_TWO_DEVICES.items():
        settings = {"strategy": "ddp", "devices": 2, "data": lambda: rows(48)} | settings
        try:
            trainer = assert_matches_eager(kind, **settings)
            assert (trainer.world_size, trainer.global_rank) == (2, rank)
            assert_compiled(explain(trainer))
        except AssertionError as error:
            raise AssertionError(name) from error
    return [each.tolist() for each in trainer.lightning_module.parameters()]


def test_two_devices_run_compiled_and_match_eager():
    first, second = on_ranks(2, fit_on_a_rank)
    assert first == second is not None
