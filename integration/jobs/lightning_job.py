"""A small real Lightning job with options of its own, and a fault to inject.

python lightning_job.py --out out --epochs 4 --fault kill --fault-step 20
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.options = options

    def training_step(self, batch, batch_index):
        time.sleep(self.options.step_seconds)
        if os.environ.get("GUARDED_RUN_ATTEMPT", "1") == "1" and self.global_step == self.options.fault_step:
            if self.options.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.options.fault == "hang":
                time.sleep(3600)
        loss = torch.nn.functional.mse_loss(self.layers(batch).squeeze(-1), batch.sum(dim=1).sin())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="out")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--continue-from", help="a checkpoint")
    parser.add_argument("--fault", choices=["none", "kill", "hang"], default="none")
    parser.add_argument("--fault-step", type=int, default=0, help="an epoch has 8 steps")
    parser.add_argument("--step-seconds", type=float, default=0.0)
    options = parser.parse_args()

    lightning.seed_everything(1)
    model = Model(options)
    loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8)
    trainer = lightning.Trainer(max_epochs=options.epochs, accelerator="cpu", default_root_dir=options.out)
    trainer.fit(model, loader, ckpt_path=options.continue_from)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    Path(options.out, "result.json").write_text(json.dumps({"weights": weights}))


if __name__ == "__main__":
    main()
