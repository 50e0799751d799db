"""A tiny Hugging Face Trainer or Lightning job whose evaluations take longer than a 2 s idle limit.

python evaluating.py huggingface
torchrun --nproc-per-node 2 evaluating.py lightning
"""

import os
import sys
import time

import torch

STEPS, EVERY = 24, 8
SAMPLES = [{"inputs": row, "labels": row.sum()} for row in torch.linspace(0, 1, 8 * 64).view(64, 8)]


def score_slowly(*_):
    until, matrix, score = time.monotonic() + 3, torch.ones(64, 64), 0.0
    while time.monotonic() < until:
        score += (matrix @ matrix).mean().item()
        time.sleep(0.01)
    return {"score": 1.0}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs, labels):
        time.sleep(0.05)
        outputs = self.layer(inputs).squeeze(-1)
        return {"loss": torch.nn.functional.mse_loss(outputs, labels), "logits": outputs}


def huggingface():
    from transformers import Trainer, TrainingArguments

    every = {"eval_steps": EVERY, "save_steps": EVERY, "logging_steps": EVERY}
    arguments = TrainingArguments("out", max_steps=STEPS, eval_strategy="steps", use_cpu=True, **every)
    Trainer(
        Model(), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES, compute_metrics=score_slowly
    ).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, index):
            self.model(**batch)

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                score_slowly()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    ranks = int(os.environ.get("DEVICES") or os.environ.get("WORLD_SIZE", "1"))
    loader = torch.utils.data.DataLoader(SAMPLES, batch_size=len(SAMPLES) // EVERY // ranks)
    trainer = lightning.Trainer(max_steps=STEPS, accelerator="cpu", devices=ranks, default_root_dir="out")
    trainer.fit(Module(), loader, loader)


if __name__ == "__main__":
    {"huggingface": huggingface, "lightning": lightning}[sys.argv[1]]()
