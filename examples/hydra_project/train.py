"""A Hydra project that fits a sine wave. It has no code for requeueing, and survives it all the same.

python examples/hydra_project/train.py trainer.devices=2
srun python examples/hydra_project/train.py
python examples/hydra_project/train.py --multirun cluster=slurm model.learning_rate=0.01,0.003
"""

import logging

import hydra
import torch
from lightning.pytorch import LightningModule, seed_everything
from omegaconf import DictConfig
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger("train")


class Regressor(LightningModule):
    def __init__(self, width: int, dropout: float, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, width), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(width, 1)
        )

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layers(inputs), targets)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def sine_wave(samples: int, *, shuffle: bool) -> DataLoader:
    inputs = torch.linspace(-3, 3, samples).unsqueeze(1)
    return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32, shuffle=shuffle)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    seed_everything(config.seed)
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    trainer.fit(Regressor(**config.model), sine_wave(2048, shuffle=True), sine_wave(256, shuffle=False))
    best = trainer.checkpoint_callback
    log.info("The best validation loss is %.4f, in %s", best.best_model_score, best.best_model_path)
    return float(best.best_model_score)


if __name__ == "__main__":
    main()
