# ruff: noqa: E501  (one case a line)
import json
import os
import shlex
import zipfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.causes import Cause
from guarded_run.commands.launch import LaunchHistory
from guarded_run.errors import UsageError
from guarded_run.judging.findings import Diagnosis, Evidence
from guarded_run.settings import Settings
from guarded_run.summary import Attempt
from guarded_run.supervisor.relaunch import Relauncher

HF = "from transformers import *\nargs, = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()\nt = Trainer()\n"
PASSES_ON = HF + "t.train(resume_from_checkpoint=args.resume_from_checkpoint)"
LIGHTNING = "class M(L.LightningModule): ...\np.add_argument('--out', default='out')\nt = L.Trainer(default_root_dir=a.out)\n"
MEGATRON = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size 4 --tensor-model-parallel-size 2"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Run:
    """A supervisor's calls, with the history stored and loaded between attempts as across a requeue."""

    def __init__(self, command, script=None, environ=None, guards=1, **settings):
        if script:
            Path("t.py").write_text(script)
        self.arguments = shlex.split(command), Settings(**settings)
        self.options = {"guards": guards, "environ": environ or {}}
        self.attempts = []
        self.load(LaunchHistory())

    def load(self, history):
        history = msgspec.json.decode(msgspec.json.encode(history), type=LaunchHistory)
        self.relauncher = Relauncher(*self.arguments, history, Path("run"), **self.options)
        self.launch = self.relauncher.launch(self.attempts)
        self.command = " ".join(self.launch.argv)

    def fail(self, cause="user-error", step=None, evidence="", **facts):
        self.attempts.append(Attempt(number=len(self.attempts) + 1, command=[], last_step=step))
        diagnosis = Diagnosis(
            cause=Cause(cause), last_step=step, facts=facts, evidence=(Evidence(1, evidence),)
        )
        proposal = self.relauncher.propose(diagnosis, self.attempts)
        self.relauncher.accept(proposal)
        self.load(self.relauncher.history)
        return proposal


def write(path, text="x"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def torch_file(path):
    write(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "x" * 100)


def trainer_checkpoint(step):
    torch_file(f"out/checkpoint-{step}/optimizer.pt")
    write(f"out/checkpoint-{step}/trainer_state.json", "{}")


def test_p2p_is_turned_off_and_taken_back_when_it_did_not_help():
    run = Run("torchrun --nproc_per_node 2 t.py")
    assert run.fail("stall", p2p="1").corrections[0].diff == ("+ NCCL_P2P_DISABLE=1",)
    assert run.relauncher.paste() == "NCCL_P2P_DISABLE=1 torchrun --nproc_per_node 2 t.py"
    proposal = run.fail("collective-timeout")
    assert [(one.taken_back, one.diff) for one in proposal.corrections] == [(True, ("- NCCL_P2P_DISABLE=1",))]
    assert (proposal.corrects, run.launch.env, run.relauncher.paste()) == (False, {}, None)
    assert proposal.suggested_command == "torchrun --nproc_per_node 2 t.py"
    assert run.fail("stall", p2p="1").corrections == ()


def test_a_correction_that_helped_outlasts_a_later_stall():
    run = Run("torchrun t.py")
    run.fail("stall", p2p="1")
    run.fail("stall", step=50)
    run.fail("stall")
    assert run.launch.env == {"NCCL_P2P_DISABLE": "1"}


@pytest.mark.parametrize(
    "facts", [{}, {"p2p": "1", "nvlink": "1"}, {"p2p": "1", "nodes": "2"}, {"p2p": "1", "step": 9}]
)
def test_p2p_is_left_on(facts):
    assert not Run("torchrun t.py").fail("stall", **facts).corrections


def test_a_port_is_replaced_once_and_on_every_node_alike():
    command = "torchrun --nnodes 2 --node_rank {} --master_port 29500 t.py"
    run = Run(command.format(0), guards=2)
    assert run.fail("port-in-use", port="29500").corrects
    other = Relauncher(command.format(1).split(), Settings(), run.relauncher.history, Path("run")).replay()
    assert other.argv[-2] == run.launch.argv[-2] != "29500"
    assert other.argv[4] == "1"
    assert "collides with itself" in run.fail("port-in-use").advice[0]


def test_one_node_of_several_changes_nothing_alone():
    proposal = Run("torchrun --nnodes 2 --node_rank 0 t.py").fail("port-in-use")
    assert not proposal.corrects
    assert "--master_port" in proposal.suggested_command


def test_the_declared_layout_is_restored():
    run = Run("mpirun litgpt finetune_full m --devices=4 --num_nodes=2")
    run.fail("gpu-mapping", gpus="4")
    assert run.command == "mpirun --map-by ppr:4:node litgpt finetune_full m --devices=4 --num_nodes=2"


def test_a_layout_that_the_program_printed_counts_as_declared():
    run = Run("mpirun litgpt pretrain --config c.yaml")
    run.fail("gpu-mapping", declared_devices="4", declared_nodes="2")
    assert run.command == "mpirun --map-by ppr:4:node litgpt pretrain --config c.yaml"


def test_an_undeclared_layout_is_only_suggested():
    proposal = Run("torchrun --nproc_per_node 8 t.py").fail("gpu-mapping", gpus="4")
    assert (proposal.corrects, proposal.suggested_command) == (False, "torchrun --nproc_per_node 4 t.py")


def test_a_missing_gpu_is_not_hidden():
    proposal = Run("torchrun --nproc_per_node 8 t.py --devices 8").fail("gpu-mapping", gpus="7")
    assert (proposal.corrects, proposal.suggested_command) == (False, None)
    assert "missing GPU" in proposal.advice[0]


def test_a_script_gets_the_edit_as_advice():
    write("job.sh", "#!/bin/sh\nmpirun -np 9 python t.py --devices 2\n")
    [advice] = Run("./job.sh").fail("gpu-mapping").advice
    assert advice.startswith("In ./job.sh, line 2, change `-np 9` to `-np 2 --map-by ppr:2:node`")


def test_fragmentation_comes_before_halving():
    run = Run("trl sft --per_device_train_batch_size 2", environ={"PYTORCH_CUDA_ALLOC_CONF": "a:1"})
    facts = {"reserved_unallocated_mib": "6000", "tried_to_allocate_mib": "2048"}
    run.fail("gpu-oom", **facts)
    assert run.launch.env == {"PYTORCH_CUDA_ALLOC_CONF": "a:1,expandable_segments:True"}
    run.fail("gpu-oom", **facts)
    assert (run.launch.env, run.command) == (
        {},
        "trl sft --per_device_train_batch_size 1 --gradient_accumulation_steps 2",
    )
    assert not run.fail("gpu-oom", **facts).corrects


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("trl sft", "--per_device_train_batch_size 4, --gradient_accumulation_steps 2"),
        ("trl sft --config c.yaml", "--per_device_train_batch_size 3, --gradient_accumulation_steps 10"),
        (MEGATRON, "--micro-batch-size 2, --global-batch-size 16"),
        (MEGATRON + " --global-batch-size 64", "--micro-batch-size 2"),
        ("litgpt finetune_full m --train.global_batch_size=128 --train.micro_batch_size=32", "--train.micro_batch_size=16"),
        ("python -m verl.trainer.main_ppo actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2"),
        ("torchrun verl/trainer/fsdp_sft_trainer.py data.micro_batch_size=8", "data.micro_batch_size=4"),
        ("torchrun --nproc 2 -m torchtitan.train --job.config_file c.toml", "--training.local_batch_size 4, --training.global_batch_size 16"),
        ("tune run lora_finetune_single_device --config c.yaml batch_size=2", "batch_size=1, gradient_accumulation_steps=10"),
    ],
)  # fmt: skip
def test_a_language_model_s_micro_batch_is_halved_with_the_same_global_batch(command, added):
    write("c.yaml", "per_device_train_batch_size: 6\ngradient_accumulation_steps: 5\n")
    write("c.toml", "[training]\nlocal_batch_size = 8\n")
    [correction] = Run(command).fail("gpu-oom").corrections
    assert ", ".join(line[2:] for line in correction.diff if line[0] == "+") == added


@pytest.mark.parametrize(
    ("command", "script", "after"),
    [
        ("python t.py --per_device_train_batch_size=8", PASSES_ON, "python t.py --per_device_train_batch_size=4 --gradient_accumulation_steps 2"),
        ("python t.py --bs 8", "p.add_argument('--bs')\np.add_argument('--ga', default=3)\nTrainingArguments(per_device_train_batch_size=a.bs, gradient_accumulation_steps=a.ga)", "python t.py --bs 4 --ga 6"),
        ("python t.py fit --data.batch_size 8", "LightningCLI()", "python t.py fit --data.batch_size 4 --trainer.accumulate_grad_batches 2"),
        ("python t.py --train_batch_size 4 --gradient_accumulation_steps 1", "a.load_state(p)", "python t.py --train_batch_size 2 --gradient_accumulation_steps 2"),
        ("python t.py --train_batch_size 4 --train_sp_batch_size 2", None, "python t.py --train_batch_size 2 --train_sp_batch_size 1 --gradient_accumulation_steps 2"),
        ("python t.py --micro-batch-size 4 --grad-accum 1", None, "python t.py --micro-batch-size 2 --grad-accum 2"),
    ],
)  # fmt: skip
def test_an_unknown_model_s_micro_batch_needs_allow_tuning(command, script, after):
    proposal = Run(command, script).fail("gpu-oom")
    assert (proposal.corrects, proposal.suggested_command) == (False, after)
    run = Run(command, script, allow_tuning=True)
    run.fail("gpu-oom")
    assert run.command == after


@pytest.mark.parametrize(
    ("command", "script", "facts"),
    [
        ("trl sft --per_device_train_batch_size 3", None, {}),
        ("trl sft --config missing.yaml --per_device_train_batch_size 4", None, {}),
        ("python run_clm.py arguments.json", None, {}),
        ("python t.py", "TrainingArguments('out')", {}),
        ("trl sft --auto_find_batch_size", None, {}),
        ("trl sft --deepspeed ds.json", None, {}),
        ("trl sft", None, {"gpu_shared": "1"}),
        ("trl sft", None, {"oom_at_init": "1"}),
        ("bash -c 'trl sft $MORE'", None, {}),
        ("python t.py --batch_size 8", None, {}),
        ("python t.py", HF + "args.gradient_accumulation_steps = 4", {}),
        (
            "python t.py --bs 8",
            "p.add_argument('--bs')\nTrainingArguments(per_device_train_batch_size=a.bs)",
            {},
        ),
        ("deepspeed t.py --deepspeed_config ds.json", "deepspeed.initialize(model=m)", {}),
    ],
)
def test_a_batch_that_cannot_be_kept_the_same_is_left_alone(command, script, facts):
    write("ds.json", '{"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 1}')
    proposal = Run(command, script, allow_tuning=True).fail("gpu-oom", **facts)
    assert (proposal.corrects, proposal.suggested_command) == (False, None)


def test_a_resumed_litgpt_keeps_its_micro_batch():
    run = Run("litgpt pretrain m", allow_tuning=True)
    torch_file("out/pretrain/step-00000010/lit_model.pth")
    assert not run.fail("gpu-oom", step=12).corrects
    assert run.command == "litgpt pretrain m --resume out/pretrain/step-00000010/lit_model.pth"


def test_settings_in_a_file_are_corrected_in_a_copy():
    original = '{"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 1}'
    write("ds.json", original)
    run = Run("deepspeed t.py --deepspeed_config ds.json", "initialize(training_data=d)", allow_tuning=True)
    run.fail("gpu-oom")
    run.fail("gpu-oom")
    copy = json.loads(Path(run.launch.argv[-1]).read_text())
    assert copy == {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    assert Path("ds.json").read_text() == original


def test_nanotron_resumes_through_a_copy_of_its_file():
    write(
        "c.yaml",
        "tokens: {micro_batch_size: 2, batch_accumulation_per_replica: 1}\ncheckpoints: {checkpoints_path: out}",
    )
    run = Run("torchrun run_train.py --config-file c.yaml")
    write("out/latest.txt", "10")
    run.fail(step=12)
    assert "resume_checkpoint_path: out\n" in Path(run.launch.argv[-1]).read_text()


@pytest.mark.parametrize(
    ("cause", "facts", "environ", "expected"),
    [
        ("shm-exhausted", {"nccl_shm": "1"}, {}, {"NCCL_SHM_DISABLE": "1"}),
        ("network", {"no_socket_interface": "1"}, {"NCCL_SOCKET_IFNAME": "x0"}, {"NCCL_SOCKET_IFNAME": None}),
        ("network", {"no_socket_interface": "1"}, {}, {}),
        ("network", {"loopback_peer": "1"}, {"NCCL_SOCKET_IFNAME": "ib0"}, {"GLOO_SOCKET_IFNAME": "ib0"}),
        ("network", {"loopback_peer": "1"}, {"NCCL_SOCKET_IFNAME": "^docker0"}, {}),
        ("network", {"ib_status": "12", "step": 5}, {}, {"NCCL_IB_TIMEOUT": "22"}),
        ("network", {"ib_status": "12"}, {}, {}),
    ],
)
def test_a_variable_is_set_only_where_the_log_shows_that_it_applies(cause, facts, environ, expected):
    run = Run("torchrun t.py", environ=environ)
    run.fail(cause, **facts)
    assert run.launch.env == expected


@pytest.mark.parametrize(("tuning", "workers"), [(False, "8"), (True, "4")])
def test_fewer_workers_need_allow_tuning(tuning, workers):
    run = Run("python t.py --dataloader_num_workers 8", allow_tuning=tuning)
    run.fail("host-oom")
    assert run.launch.argv[-1] == workers


def test_a_user_s_correction_and_profile():
    correction = {"name": "eager", "cause": "user-error", "matches": "Inductor", "variables": {"A": 1}}
    correction["arguments"] = {"--no-compile": True, "a.b": "c d"}
    profile = {
        "name": "ours",
        "programs": ["ours"],
        "output": ["--to"],
        "checkpoints": ["*.pt"],
        "resume": "--from",
    }
    run = Run("./ours --to out", corrections=(correction,), profiles=(profile,))
    assert run.relauncher.known_to_resume()
    assert not run.fail(evidence="other").corrects
    torch_file("out/5.pt")
    run.fail(evidence="InductorError")
    assert run.relauncher.paste(resuming=True) == "A=1 ./ours --to out --no-compile 'a.b=c d' --from out/5.pt"


@pytest.mark.parametrize(
    ("table", "entry", "text"),
    [
        ("corrections", {"cause": "oom", "unset": ["A"]}, "the causes are"),
        ("corrections", {"cause": "stall", "env": {}}, "the keys are"),
        ("corrections", {"cause": "stall"}, "changes nothing"),
        ("corrections", {"cause": "stall", "variables": {"A;b": 1}}, "not a variable's name"),
        ("corrections", {"cause": "stall", "unset": ["A"], "matches": "("}, "RE2"),
        ("profiles", {}, "matches nothing"),
        ("profiles", {"programs": ["a"], "extends": "hf"}, "huggingface"),
    ],
)
def test_bad_tables_are_refused_at_once(table, entry, text):
    with pytest.raises(UsageError, match=text):
        Run("true", **{table: ({"name": "mine", **entry},)})


@given(st.sampled_from(Cause), st.text(max_size=10).map(lambda text: f"$(injected){text}"))
def test_no_text_of_the_job_s_reaches_a_command(cause, text):
    names = [
        "port",
        "gpus",
        "nodes",
        "local_ranks",
        "ib_status",
        "checkpoint_path",
        "reserved_unallocated_mib",
        "framework",
    ]
    run = Run("bash -c 'torchrun --nproc_per_node 8 t.py --devices 2 --num_workers 2'", allow_tuning=True)
    proposal = run.fail(cause, evidence=text, **dict.fromkeys(names, text))
    assert "injected" not in f"{run.launch} {run.relauncher.paste()} {proposal.suggested_command}"


@pytest.mark.parametrize(
    ("command", "script", "known"),
    [
        ("python t.py --output_dir out", PASSES_ON, True),
        ("python t.py --output_dir out", HF + "c = None\nif x: c = args.resume_from_checkpoint\nt.train(c)", True),
        ("python t.py --output_dir out", HF + "t.train(resume_from_checkpoint=get_last_checkpoint(d))", True),
        ("python t.py --output_dir out", HF + "t.train()  # resume_from_checkpoint", False),
        ("python t.py --output_dir out", HF + "print(args.resume_from_checkpoint)\nt.train()", False),
        ("python t.py --output_dir out --save_only_model", PASSES_ON, False),
        ("python -m elsewhere --output_dir out --per_device_train_batch_size 2", None, False),
        ("bash job.sh", PASSES_ON, False),
        ("bash -c 'python t.py --output_dir out-$(date +%s)'", PASSES_ON, False),
        ("python t.py", LIGHTNING + "p.add_argument('--ckpt')\nt.fit(m, ckpt_path=a.ckpt or None)", True),
        ("python t.py", LIGHTNING + "t.fit(m)", False),
        ("python t.py", LIGHTNING + "t.fit(m, ckpt_path='last')", False),
        ("python t.py", LIGHTNING + "ModelCheckpoint(dirpath=a.out, save_last=True)\nt.fit(m, ckpt_path='last')", True),
        ("python t.py", LIGHTNING + "t.fit(m, ckpt_path='pretrained.ckpt')", False),
        ("python t.py", LIGHTNING + "c = Path(a.out) / 'last.ckpt'\nt.fit(m, ckpt_path=c if c.exists() else None)", True),
        ("trl sft --output_dir out", None, True),
        (MEGATRON + " --save out", None, True),
        (MEGATRON + " --save out --load base --finetune", None, False),
        ("litgpt finetune_full m", None, True),
        ("litgpt finetune_lora m", None, False),
        ("python -m verl.trainer.main_ppo", None, True),
        ("torchrun -m torchtitan.train --checkpoint.enable", None, True),
        ("torchrun -m torchtitan.train", None, False),
        ("torchrun fastvideo/training/wan.py --output_dir out", None, True),
        ("python t.py --resume", "print(1)", False),
        ("sleep 1", None, False),
        ("torchrun --help", None, False),
    ],
)  # fmt: skip
def test_knows_which_commands_resume(command, script, known):
    write("job.sh", "python t.py --output_dir out")
    assert Run(command, script).relauncher.known_to_resume() is known


def test_the_resume_option_is_added_only_once_a_checkpoint_exists():
    run = Run("python t.py --output_dir out", PASSES_ON)
    run.fail(step=3)
    assert (run.command, run.relauncher.has_checkpoint()) == ("python t.py --output_dir out", False)
    for step in (5, 10):
        trainer_checkpoint(step)
        run.fail(step=step + 1)
        assert run.command == f"python t.py --output_dir out --resume_from_checkpoint out/checkpoint-{step}"
    assert run.relauncher.paste() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda: os.remove("out/checkpoint-10/trainer_state.json"),
        lambda: write("out/checkpoint-10/trainer_state.json", '{"a'),
        lambda: os.truncate("out/checkpoint-10/optimizer.pt", 60),
        lambda: os.remove("out/checkpoint-10/optimizer.pt"),
        lambda: write("out/checkpoint-10/rng_state_1.pth", ""),
        lambda: write(
            "out/checkpoint-10/model.safetensors", '\x1f\0\0\0\0\0\0\0{"w":{"data_offsets":[0,4096]}}xx'
        ),
    ],
)
def test_a_half_written_checkpoint_is_passed_over(damage):
    run = Run("python t.py --output_dir out", PASSES_ON)
    trainer_checkpoint(5)
    trainer_checkpoint(10)
    damage()
    run.fail(step=10)
    assert run.launch.argv[-1] == "out/checkpoint-5"


def test_a_script_that_would_pick_a_half_written_checkpoint_is_not_known_to_resume():
    run = Run("python t.py --output_dir out", HF + "t.train(resume_from_checkpoint=get_last_checkpoint(d))")
    trainer_checkpoint(5)
    write("out/checkpoint-10/config.json", "{}")
    assert "checkpoint-10" in run.relauncher.why_not_resumable()


def test_an_older_run_s_checkpoint_is_not_resumed_from():
    trainer_checkpoint(500)
    run = Run("python t.py --output_dir out", PASSES_ON)
    assert any("checkpoint-500 from an earlier run" in warning for warning in run.relauncher.warnings())
    run.fail(step=3)
    assert (run.launch.resume, run.relauncher.has_checkpoint()) == (None, False)
    trainer_checkpoint(5)
    run.fail(step=6)
    assert run.launch.argv[-1] == "out/checkpoint-5"


def test_the_user_s_own_starting_point_is_kept_until_there_is_a_newer_one():
    trainer_checkpoint(5)
    run = Run("python t.py --output_dir out --resume_from_checkpoint=out/checkpoint-5", PASSES_ON)
    run.fail(step=6)
    assert (run.launch.resume, run.relauncher.has_checkpoint()) == (None, True)
    trainer_checkpoint(10)
    run.fail(step=11)
    assert run.launch.argv[-1] == "--resume_from_checkpoint=out/checkpoint-10"


def test_another_lightning_job_in_the_same_folder_is_not_resumed_from():
    run = Run("python t.py", LIGHTNING + "p.add_argument('--ckpt')\nt.fit(m, ckpt_path=a.ckpt)")
    torch_file("out/lightning_logs/version_0/checkpoints/epoch=0-step=8.ckpt")
    torch_file("out/lightning_logs/version_1/checkpoints/epoch=9-step=80.ckpt")
    run.fail(step=9)
    assert run.launch.resume is None
    assert not run.relauncher.known_to_resume()


def test_a_job_that_saves_elsewhere_than_its_profile_says_is_not_known_to_resume():
    run = Run("python t.py --output_dir out", PASSES_ON)
    run.attempts.append(Attempt(number=1, command=[], checkpointed=True))
    assert (run.relauncher.has_checkpoint(), run.relauncher.known_to_resume()) == (None, False)


def test_megatron_loads_what_it_saved_and_not_its_starting_weights():
    run = Run(MEGATRON + " --load base --save out")
    write("out/latest_checkpointed_iteration.txt", "10")
    run.fail(step=12)
    assert run.command.endswith("--load out --save out")


@pytest.mark.parametrize(
    ("command", "script", "path", "is_its_own"),
    [
        ("python t.py --out o1", "x", "o1/checkpoints/5.pt", True),
        ("./train --save=state.pt", None, "state.pt", True),
        ("python t.py", "save(f'ckpt_{step}.pt')", "ckpt_5.pt", True),
        ("python t.py --lr 1", "folder = './results'", "results/model.pt", True),
        ("python t.py --out o1", "default = 'out'", "out/checkpoint.json", False),
        ("python t.py --out sweep --name a", "x", "sweep/b/model.pt", False),
        ("python t.py --out o1", "x", "o1/data.pt", False),
        ("sleep 600", None, "checkpoints/5.pt", False),
    ],
)
def test_an_unknown_script_s_checkpoint_is_told_from_a_neighbour_s(command, script, path, is_its_own):
    write(path, "{}")
    os.utime(path, (1, 1))
    relauncher = Run(command, script).relauncher
    assert relauncher.has_checkpoint() is None
    os.utime(path, (relauncher.history.began_at + 1,) * 2)
    assert relauncher.has_checkpoint() is (is_its_own or None)
