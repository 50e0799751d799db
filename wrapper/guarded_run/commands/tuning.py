"""Smaller micro batches with the same global batch, and fewer loader workers."""

import re
from math import prod

from guarded_run.commands.configs import read_config
from guarded_run.commands.launch import Edit
from guarded_run.commands.layout import declared, job_ranks
from guarded_run.commands.options import key_of
from guarded_run.commands.trainer import Setting, Trainer
from guarded_run.commands.words import UNKNOWN, number

_WORKERS = (
    r"(?:.*\.)?(?:(?:data-?loader|data|loader|train)-)?(?:num-|n-)?(?:data-|loading-)?workers(?:-per-gpu)?"
)


class NotEquivalent(Exception):
    """The message says why the micro batch cannot be halved."""


def halve_micro_batch(trainer: Trainer, *, has_checkpoint: bool) -> list[Edit]:
    profile = trainer.profile
    micro = trainer.setting(profile.micro_batch)
    if micro is None or micro.name is None or not micro.count or trainer.job.program.partial:
        raise NotEquivalent("the guard knows no option for its micro batch")
    if micro.count % 2:
        raise NotEquivalent(f"{micro.name} is {micro.count}")
    if obstacle := trainer.first_on(profile.batch_obstacles) or _fixed_elsewhere(trainer):
        raise NotEquivalent(f"{obstacle} also governs the batch")
    if profile.counts_micro_batches and has_checkpoint:
        raise NotEquivalent("its checkpoints count micro batches, so it would resume at the wrong place")
    if trainer.script and key_of(micro.name) in trainer.script.overridden:
        raise NotEquivalent(f"the script sets {micro.name} itself")
    edits = [trainer.edit(micro.name, str(micro.count // 2)), *_keep_global_batch(trainer, micro)]
    for names, factor in ((profile.also_halve, 0.5), (profile.also_double, 2)):
        for name in names:
            setting = trainer.setting([name])
            if setting and setting.count and (setting.count * factor) % 1 == 0:
                edits.append(trainer.edit(name, str(int(setting.count * factor))))
    return edits


def fewer_workers(trainer: Trainer) -> list[Edit]:
    options = {option.key: option for option in trainer.job.program.options}
    # PyTorch refuses these settings without a worker.
    fewest = int(any(re.search("persistent|prefetch", key) for key in options))
    counts = (
        (option, number(option.value)) for key, option in options.items() if re.fullmatch(_WORKERS, key)
    )
    return [
        Edit("option", option.spelling.rstrip("="), str(max(count // 2, fewest)))
        for option, count in counts
        if count and count > fewest
    ]


def _keep_global_batch(trainer: Trainer, micro: Setting) -> list[Edit]:
    profile = trainer.profile
    accumulation, whole = trainer.setting(profile.accumulation), trainer.setting(profile.global_batch)
    if accumulation and accumulation.name and accumulation.count:
        if trainer.script and key_of(accumulation.name) in trainer.script.overridden:
            raise NotEquivalent(f"the script sets {accumulation.name} itself")
        return [trainer.edit(accumulation.name, str(accumulation.count * 2))]
    replicas = _replicas(trainer)
    if accumulation is None and whole and whole.count:
        if profile.counts_micro_batches and whole.count % ((micro.count or 1) * (replicas or 1)):
            raise NotEquivalent("the global batch is not a multiple of it")
        return []
    is_unset = whole is None or whole.value == "-1"
    is_all_seen = trainer.config or not profile.config  # torchtitan may take its settings from Python code
    if (
        is_unset
        and profile.model_parallel
        and replicas
        and is_all_seen
        and micro.name == profile.micro_batch[0]
    ):
        return [trainer.edit(profile.global_batch[0], str((micro.count or 0) * replicas))]
    raise NotEquivalent("the guard knows no option that would keep the global batch")


def _replicas(trainer: Trainer) -> int | None:
    """The data-parallel size."""
    own = declared(trainer.job)
    world = job_ranks(trainer.job, trainer.files).total or (own and own.per_node * (own.nodes or 1))
    settings = (trainer.setting([name]) for name in trainer.profile.model_parallel)
    parallel = prod((setting.count or 0) if setting else 1 for setting in settings)
    return world // parallel if world and parallel and world % parallel == 0 else None


def _fixed_elsewhere(trainer: Trainer) -> str | None:
    """DeepSpeed's numbers must agree with the options, unless they are "auto"."""
    job = trainer.job
    accelerate = job.wrapper("accelerate")
    if accelerate and accelerate.find("gradient-accumulation-steps"):
        return "accelerate's --gradient_accumulation_steps"
    paths = [job.program.value("deepspeed")]
    paths += (
        [accelerate.value("config-file"), accelerate.value("deepspeed-config-file")] if accelerate else []
    )
    for path in filter(None, paths):
        config = read_config(job.path(path), trainer.files) or {}
        keys = ("train-micro-batch-size-per-gpu", "gradient-accumulation-steps")
        if any(key.endswith(keys) and value not in ("auto", UNKNOWN) for key, value in config.items()):
            return path
    return None
