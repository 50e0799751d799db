"""A small real Hugging Face Trainer job. It takes the Trainer's own options, and a fault to inject.

python hf_trainer.py --output_dir out --max_steps 12 --save_steps 4 --fault kill --fault_step 7
"""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed


@dataclass
class Faults:
    fault: str = "none"  # kill, kill-while-saving or hang: once, in the first attempt
    fault_step: int = 0
    largest_batch: int = 1024  # a larger micro batch runs out of memory
    step_seconds: float = 0.0


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"inputs": self.inputs[index], "labels": self.inputs[index].sum().sin()}


class Model(torch.nn.Module):
    def __init__(self, largest_batch):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.largest_batch = largest_batch

    def forward(self, inputs, labels):
        if len(inputs) > self.largest_batch:
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 39.39 GiB of "
                "which 1.06 GiB is free. Of the allocated memory 37.50 GiB is allocated by PyTorch, and "
                "120.00 MiB is reserved by PyTorch but unallocated."
            )
        return {"loss": torch.nn.functional.mse_loss(self.layers(inputs).squeeze(-1), labels)}


class Injector(TrainerCallback):
    def __init__(self, faults):
        self.faults = faults

    def is_due(self, fault, state):
        is_first = os.environ.get("GUARDED_RUN_ATTEMPT", "1") == "1"
        return is_first and self.faults.fault == fault and state.global_step == self.faults.fault_step

    def on_step_begin(self, args, state, control, **kwargs):
        time.sleep(self.faults.step_seconds)
        if self.is_due("kill", state):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.is_due("hang", state):
            time.sleep(3600)

    def on_save(self, args, state, control, **kwargs):
        if self.is_due("kill-while-saving", state):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / "trainer_state.json").unlink()
            os.truncate(folder / "optimizer.pt", 100)
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    arguments, faults = HfArgumentParser((TrainingArguments, Faults)).parse_args_into_dataclasses()
    set_seed(arguments.seed)
    model = Model(faults.largest_batch)
    trainer = Trainer(model=model, args=arguments, train_dataset=Samples(), callbacks=[Injector(faults)])
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    result = {
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "micro_batch": arguments.per_device_train_batch_size,
        "global_batch": arguments.train_batch_size * arguments.gradient_accumulation_steps,
    }
    Path(arguments.output_dir, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
