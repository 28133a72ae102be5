"""Data-parallel training with Lightning's Trainer, which starts the ranks itself.

    python examples/frameworks/lightning_trainer.py --devices 2

An epoch is one batch of all the data, so the losses do not depend on the number of ranks.
"""

import argparse

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

EPOCHS, SAMPLES, FEATURES, HIDDEN = 5, 12, 16, 64


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, FEATURES)
        )

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def on_validation_end(self):
        loss = self.trainer.callback_metrics["loss"]
        self.print(f"step {self.current_epoch}: loss {loss:.6f}", flush=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--backend", default="plait", help='"default" leaves it to Lightning')
    options = parser.parse_args()
    backend = None if options.backend == "default" else options.backend

    torch.manual_seed(0)
    model = Autoencoder()
    data = DataLoader(torch.randn(SAMPLES, FEATURES), batch_size=SAMPLES)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.devices,
        strategy=DDPStrategy(process_group_backend=backend),  # The one change.
        max_epochs=EPOCHS,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data, data)


if __name__ == "__main__":
    main()
