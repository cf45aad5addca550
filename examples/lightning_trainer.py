"""Branches under Lightning's Trainer. Run `python -m examples.lightning_trainer`."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from branchpar import ParallelBranches


def towers():
    return [nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)) for _ in range(3)]


class Regressor(lightning.LightningModule):
    def __init__(self, branches):
        super().__init__()
        self.branches, self.head = branches, nn.Linear(12, 1)

    def loss(self, x, y):
        return nn.functional.mse_loss(self.head(self.branches(x)), y)

    def training_step(self, batch):
        return self.loss(*batch)

    def validation_step(self, batch):
        self.log("error", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(branches):
    """Return the trained model and its error."""
    torch.manual_seed(0)
    x = torch.randn(500, 8)
    batches = DataLoader(TensorDataset(x, x[:, :1].sin()), 32)
    trainer = lightning.Trainer(
        devices=1,  # Lightning's one device is the home. The branches keep their own.
        max_epochs=5,
        gradient_clip_val=1.0,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Regressor(branches), batches, batches)
    return model, trainer.callback_metrics["error"].item()


if __name__ == "__main__":
    _, error = fit(ParallelBranches(towers(), "auto", merge="cat", static=True))
    print(f"Mean square error: {error:.3f}")
