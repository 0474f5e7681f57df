"""Trains a small regression with Lightning, which leaves its logs and checkpoints in the current folder."""

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Dropout(0.1), torch.nn.Linear(24, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[:, 1:]), batch[:, :1])

    def validation_step(self, batch):
        self.log("validation_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(7)
rows = torch.randn(32, 25)
training, validation = (torch.utils.data.DataLoader(rows, batch_size=16, shuffle=each) for each in (True, False))
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=1, enable_progress_bar=False)
trainer.fit(Regression(), training, validation)
