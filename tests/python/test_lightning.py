"""gradplan.lightning under a real Trainer, against the same Trainer without it."""

import lightning as L
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gradplan.lightning
from small_models import Classifier, batch

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning"
)


class Learner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Classifier()

    def training_step(self, batch, batch_idx):
        loss = self.net(*batch) * (1 + batch_idx / 4)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log_dict({"validation": self.net(*batch), "one": 1.0})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(module, folder, compiled=True, epochs=2, checkpoint=None, frozen=False, **settings):
    trainer = L.Trainer(
        callbacks=[gradplan.lightning.CompileSteps(max_plans=2, frozen=frozen)] if compiled else [],
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    data = DataLoader(TensorDataset(*batch(rows=22)), batch_size=6)
    trainer.fit(module, data, data, ckpt_path=checkpoint)
    return trainer


def assert_agree(trainer, other):
    assert trainer.global_step == other.global_step
    assert_close(trainer.callback_metrics, other.callback_metrics)
    assert_close(trainer.lightning_module.state_dict(), other.lightning_module.state_dict())
    assert_close(trainer.optimizers[0].state_dict(), other.optimizers[0].state_dict())


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_clip_val": 0.1}, {"frozen": True}], ids=["plain", "clipped", "frozen"]
)
def test_training_logs_schedules_and_checkpoints_match_eager(settings, tmp_path):
    first = fit(Learner(), tmp_path / "compiled", **settings)
    assert_agree(first, fit(Learner(), tmp_path / "eager", compiled=False, **settings))
    assert "training_step" not in vars(first.lightning_module)

    resume = {"epochs": 3, "checkpoint": first.checkpoint_callback.best_model_path, **settings}
    assert_agree(
        fit(Learner(), tmp_path / "a", **resume), fit(Learner(), tmp_path / "b", compiled=False, **resume)
    )


class Annealed(Learner):
    def training_step(self, batch, batch_idx):
        return self.net(*batch) * self.current_epoch


def test_a_step_may_read_the_trainer(tmp_path):
    assert_agree(fit(Annealed(), tmp_path / "a"), fit(Annealed(), tmp_path / "b", compiled=False))


class Watched(Learner):
    def on_after_backward(self):
        self.log("norm", self.net.head.weight.grad.norm())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (Annealed, {"frozen": True}, "current_epoch"),
        (Watched, {}, "on_after_backward"),
        (Learner, {"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        (Learner, {"precision": "bf16-mixed"}, "precision"),
    ],
)
def test_what_would_differ_from_eager_is_refused(kind, settings, message, tmp_path):
    with pytest.raises(gradplan.Error, match=message):
        fit(kind(), tmp_path, num_sanity_val_steps=0, **settings)
