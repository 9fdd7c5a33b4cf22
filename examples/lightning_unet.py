"""A U-Net with a masked cross entropy, as a LightningModule under a Trainer.

On a GPU, a label out of range ends an eager run with "an illegal memory access". A compiled step names the
value and the line, and changes nothing. This needs `pip install lightning`.
"""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradplan.lightning

CLASSES = 3


def block(fan_in, fan_out):
    return nn.Sequential(nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.BatchNorm2d(fan_out), nn.ReLU())


class UNet(L.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.stem, self.down, self.up = block(1, width), block(width, 2 * width), block(3 * width, width)
        self.head = nn.Conv2d(width, CLASSES, 1)

    def forward(self, image):
        skip = self.stem(image)
        x = self.down(F.max_pool2d(skip, 2))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(self.up(torch.cat([skip, x], dim=1)))

    def masked_loss(self, batch):
        image, labels, region = batch
        return (F.cross_entropy(self(image), labels, reduction="none") * region).sum() / region.sum()

    def training_step(self, batch, batch_idx):
        loss = self.masked_loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.masked_loss(batch))

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch}: validation loss {self.trainer.callback_metrics['val_loss']:.4f}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)]


def dataset(count):
    """A pixel's class is its band of brightness. Only some pixels count."""
    image = F.interpolate(torch.randn(count, 1, 4, 4), size=16, mode="bilinear")
    labels = torch.bucketize(image[:, 0], torch.tensor([-0.3, 0.3]))
    return TensorDataset(image, labels, (torch.rand(count, 16, 16) < 0.6).float())


torch.manual_seed(0)
train, validation = dataset(64), dataset(16)
with tempfile.TemporaryDirectory() as folder:
    best = L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(
        callbacks=[gradplan.lightning.CompileSteps(), best],
        accelerator="cpu",
        max_epochs=5,
        logger=L.pytorch.loggers.CSVLogger(folder),
        log_every_n_steps=4,
        enable_progress_bar=False,
    )
    trainer.fit(UNet(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(validation, batch_size=8))

    validation.tensors[1][2, 5, 7] = 255
    try:
        trainer.validate(
            UNet.load_from_checkpoint(best.best_model_path), DataLoader(validation, batch_size=8)
        )
    except gradplan.DataError as error:
        print(error)
