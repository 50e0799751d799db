# ruff: noqa: E501  (one case a line)
import pytest

from guarded_run.commands.checks.everything import check
from guarded_run.commands.checks.findings import Machine
from guarded_run.commands.checks.job_files import read_job_file
from guarded_run.commands.command import Files, read_command
from guarded_run.records.redaction import Redactor

SBATCH = "#!/bin/bash\n#SBATCH -N 2 --gres=gpu:a100:4 # two nodes\n"
PBS = "#PBS -l select=2:ncpus=48:ngpus=4"


def findings(script, environ=None, texts=None, **machine):
    files = Files(text=(texts or {}).get, script=(texts or {}).get)
    request, reading, found = read_job_file(script, "job.sh", environ or {}, files)
    asked = {"submitted": bool(request.scheduler), "requested_gpus": request.gpus, "runs_here": False}
    return found + check(reading, Machine(files=files, masked=Redactor().command, **asked | machine))


def kinds(script, **options):
    return [f"{finding.severity} {finding.check}" for finding in findings(script, **options)]


@pytest.mark.parametrize(
    ("script", "expected", "text"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4 t.py", "error too-many-ranks", "lists 2"),
        (SBATCH + "G=8\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node=$G t.py", "error too-many-ranks", "has 4"),
        (SBATCH + "#SBATCH --ntasks-per-node=8\nsrun python t.py", "error too-many-ranks", "8 ranks"),
        (PBS + ":mpiprocs=48\nmpirun python t.py", "error too-many-ranks", "48 ranks"),
        (PBS + "\nmpirun litgpt pretrain --devices=4 --num_nodes=2", "error too-many-ranks", "--map-by ppr:4:node"),
        ("torchrun --nproc_per_node 4 t.py fit --trainer.devices 2", "error layout", "--nproc_per_node 2"),
        (SBATCH + "#SBATCH --ntasks-per-node=4\nsrun python t.py --devices 4 --num_nodes 1", "error layout", "8 ranks in all"),
        (SBATCH + "srun torchrun --nnodes 4 t.py", "error layout", "expects 4"),
        (SBATCH + "srun torchrun --nnodes 2 --node_rank $SLURM_PROCID t.py", "warning layout", "node rank 0"),
        ("torchrun --nproc_per_node 6 t.py --tensor-model-parallel-size 4", "warning layout", "over 4 ranks"),
        ("CUDA_VISIBLE_DEVICE=0,1 torchrun t.py", "error misspelt", "CUDA_VISIBLE_DEVICES"),
        ("export NCCL_SOCKET_IFNMAE=ib0\npython t.py", "error misspelt", "NCCL_SOCKET_IFNAME"),
        ("mpirun -n 2 -x NCCL_IB_DISABLED=1 python t.py", "error misspelt", "NCCL_IB_DISABLE?"),
        ("export NCCL_BLOCKING_WAIT=1\npython t.py", "warning renamed", "TORCH_NCCL_BLOCKING_WAIT"),
        ("VLLM_ATTENTION_BACKEND=X\npython t.py", "warning not-exported", "VLLM_ATTENTION_BACKEND"),
        ("CUDA_VISIBLE_DEVICES=0\necho $CUDA_VISIBLE_DEVICES\npython t.py", "warning not-exported", "export CUDA"),
        ("export CUDA_LAUNCH_BLOCKING=1\npython t.py", "warning debugging", "CUDA_LAUNCH_BLOCKING=1"),
        ("python t.py 2>&1 | tee log", "warning no-pipefail", "pipefail"),
        ("set -eo pipefail\npython t.py a.b=1 2>&1 | tee log \\\n a.c=2", "error swallowed-argument", "a.c=2"),
        ("set -o pipefail\npython t.py | tee -a log --lr 1", "error swallowed-argument", "--lr"),
        ("python t.py \\\n --a 1\n --b 2", "warning lost-argument", "--b"),
        ("python t.py \\\n --a 1 \\ \n --b 2", "warning lost-argument", "--b"),
        ("python t.py \\\n # --a 1 \\\n --b 2", "warning lost-argument", "--b"),
        ("python t.py\xa0--a 1", "warning file-form", "no-break space"),
        ("python t.py \u2014a 1 # \u201cok", "warning file-form", "em dash"),
        ("python t.py --access_token abcdefgh", "warning secret", "--access_token"),
        ("python t.py --hub_token=$T", "warning secret", "--hub_token"),
        (SBATCH + "cd x\n#SBATCH --time 5\npython t.py", "warning late-directive", "ignores"),
    ],
)  # fmt: skip
def test_finds_the_mistake(script, expected, text):
    assert kinds(script) == [expected]
    assert text in findings(script)[0].message


@pytest.mark.parametrize(
    "script",
    [
        "",
        SBATCH + "srun bash -c 'torchrun --nnodes 2 --nproc_per_node 4 --node_rank $SLURM_PROCID t.py'",
        SBATCH + "#SBATCH --ntasks-per-node=4\nsrun python t.py --devices 4 --num_nodes 2",
        PBS + ":mpiprocs=4\nmpirun litgpt pretrain --devices 4 --num_nodes 2",
        "mpirun --map-by ppr:4:node litgpt pretrain --devices 4 --num_nodes 2",
        "mpirun $MPI_OPTIONS python t.py --devices 4",
        "mpirun -np 8 -hostfile $PBS_NODEFILE python t.py --devices 4 --num_nodes 2",
        "CUDA_VISIBLE_DEVICES= torchrun --nproc_per_node 4 t.py",
        "CUDA_VISIBLE_DEVICES=$G torchrun --nproc_per_node 4 t.py",
        "export CUDA_VISIBLE_DEVICES=0\nunset CUDA_VISIBLE_DEVICES\ntorchrun --nproc_per_node 4 t.py",
        "set -a\nNCCL_DEBUG=INFO\npython t.py",
        "NCCL_DEBUG=INFO\nexport NCCL_DEBUG\npython t.py",
        "NCCL_DEBUG=INFO\nmpirun -n 2 -x NCCL_DEBUG=$NCCL_DEBUG python t.py",
        "export CUDA_HOME=/a NCCL_HOME=/b NCCL_MAX_CTAS=4 NCCL_FASTRAK_IFNAME=a\npython t.py",
        "export NCCL_ASYNC_ERROR_HANDLING=1 TORCH_NCCL_ASYNC_ERROR_HANDLING=1\npython t.py",
        "# export CUDA_LAUNCH_BLOCKING=1\ncat <<E\nCUDA_VISIBLE_DEVICE=0 python t.py | tee a --b\nE\n",
        "#!/bin/bash -eo pipefail\npython t.py | tee a",
        "python t.py | tee a\nexit ${PIPESTATUS[0]}",
        "python t.py && ls 2>&1 | tail",
        "set -o pipefail\npython t.py | tee -a logs/lr=3.log lr=3.txt",
        "python t.py --tokenizer gpt2 --max_tokens 100000 --eos_token '</s>'",
    ],
)
def test_a_sound_script_has_no_findings(script):
    assert findings(script) == []


def test_a_branch_that_may_not_run_only_gets_a_warning():
    script = SBATCH + "if [ $BIG ]; then torchrun --nproc_per_node 8 t.py; fi"
    assert kinds(script) == ["warning too-many-ranks"]


def test_this_machine_s_gpus_count_for_a_command_and_not_for_a_submitted_script():
    reading = read_command(["torchrun", "--nproc-per-node=4", "t.py"], {})
    assert [one.severity for one in check(reading, Machine(gpus=lambda: 2))] == ["error"]
    assert kinds("#SBATCH -N1\ntorchrun --nproc-per-node=4 t.py", gpus=lambda: 2) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--master_port 29500", ["error"]),
        ("", ["warning"]),
        ("--standalone", []),
        ("--master_port 29501", []),
        ("--master_port 29500 --nnodes 2 --node_rank 1", []),
    ],
)
def test_a_taken_port(options, expected):
    reading = read_command(["torchrun", *options.split(), "t.py"], {})
    assert [one.severity for one in check(reading, Machine(is_port_taken=(29500).__eq__))] == expected


def test_little_disk_and_shared_memory():
    assert kinds("python t.py", free_bytes=lambda path: 64 << 20) == ["warning disk", "warning shared-memory"]


@pytest.mark.parametrize("form", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n")])
def test_a_script_from_windows_gives_the_same_findings_and_names_its_fault(form):
    script = SBATCH + "torchrun \\\n  --nproc_per_node 8 t.py\n"
    fault, *rest = findings(form(script))
    assert (fault.check, rest) == ("file-form", findings(script))


def test_follows_a_submit_file_to_its_executable():
    submit = "name = run\nexecutable = $(name).sh\narguments = \"4 'a b'\"\nrequest_GPUs = 2\nqueue\n"
    [found] = findings(submit, texts={"./run.sh": "#!/bin/sh\ntorchrun --nproc_per_node $1 t.py\n"})
    assert (found.severity, found.check, found.file, found.line) == ("error", "too-many-ranks", "./run.sh", 2)
