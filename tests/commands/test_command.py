# ruff: noqa: E501  (one case a line)
import shlex

import pytest

from guarded_run.commands.command import Files, read_command
from guarded_run.commands.layout import Ranks, job_ranks
from guarded_run.commands.outputs import describe
from guarded_run.commands.words import UNKNOWN
from tests.support import TRAIN

SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "8"}


def main(command, environ=None, **texts):
    files = Files(text=texts.get)
    return read_command(shlex.split(command), environ or {}, files).main


def words(script, **environ):
    return [word.text for word in read_command(["bash", "-c", script], environ).jobs[-1].program.words]


@pytest.mark.parametrize(
    ("command", "launchers", "program"),
    [
        ("torchrun --standalone --nproc_per_node=8 t.py --lr 1", "torchrun", "t.py"),
        ("python3.11 -u -X dev -m torch.distributed.run --nproc 2 -m pkg.train", "torchrun", "pkg.train"),
        ("python -mtorch.distributed.launch --use_env t.py", "torchrun", "t.py"),
        ("torchrun --no-python -r3 -t 1 python t.py", "torchrun", "t.py"),
        ("env -u A B=1 uv run --with rich --no-sync torchrun t.py", "torchrun", "t.py"),
        ("accelerate launch --multi_gpu --mixed_precision bf16 --use_fsdp t.py", "accelerate", "t.py"),
        ("deepspeed -i localhost:0,1 --no_local_rank --module pkg.t", "deepspeed", "pkg.t"),
        ("mpirun --mca pml ob1 -x A=1 -report-bindings -np 4 litgpt pretrain", "openmpi", "litgpt"),
        ("mpiexec -ppn 4 -genv A 1 -l python t.py", "mpich", "t.py"),
        ("srun -lK1 -N2 --exclusive --gres gpu:4 -u torchrun t.py", "srun torchrun", "t.py"),
        ("srun --container-image x.sqsh --no-container-mount-home --newer python t.py", "srun", "t.py"),
        ("srun bash -lc 'cd /a && source env.sh; exec torchrun t.py 2>&1 | tee log'", "srun torchrun", "t.py"),
        ("timeout -k 5 1h nice -n 3 conda run -n x python t.py", "", "t.py"),
        ("srun apptainer exec --nv -B /a x.sif torchrun t.py", "srun torchrun", "t.py"),
        ("srun guarded-run --resumable --walltime 2h -- torchrun t.py", "srun torchrun", "t.py"),
        ("tune run --nproc_per_node 2 lora_finetune_distributed --config c", "torchrun", "lora_finetune_distributed"),
        ("bash -c 'python prepare.py && torchrun $ARGS t.py'", "torchrun", "t.py"),
    ],
)  # fmt: skip
def test_finds_the_launchers_and_the_program(command, launchers, program):
    job = main(command)
    assert " ".join(call.name for call in job.launchers) == launchers
    assert job.program.name == program


def test_two_training_commands_have_no_main_one():
    assert main("bash -c 'torchrun a.py; torchrun b.py'") is None


def test_the_installed_mpi_decides_where_the_options_do_not():
    files = Files(real_program=lambda name: "/usr/bin/mpiexec.hydra")
    assert read_command(["mpirun", "-n", "2", "a"], {}, files).main.launcher.name == "mpich"


@pytest.mark.parametrize(
    ("command", "environ", "ranks"),
    [
        ("torchrun t.py", {}, (1, 1, 1)),
        ("torchrun --nnodes 2 --nproc-per-node=4 t.py", {}, (4, 2, 8)),
        ("torchrun --nnodes 1:4 --nproc-per-node gpu t.py", {}, (None, None, None)),
        ("torchrun t.py", {"PET_NPROC_PER_NODE": "3"}, (3, 1, 3)),
        ("accelerate launch --num_processes 16 --num_machines 2 t.py", {}, (8, 2, 16)),
        ("accelerate launch --config_file a.yaml t.py", {}, (4, 2, 8)),
        ("deepspeed --include a:0,1@b:2,3 t.py", {}, (2, 2, 4)),
        ("mpirun -np 6 t", {}, (6, 1, 6)),
        ("mpirun -np 8 --map-by ppr:4:node:PE=2 t", {}, (4, 2, 8)),
        ("mpirun -H a:4,b:4 t", {}, (4, 2, 8)),
        ("mpirun -np 8 -hostfile hosts t", {}, (4, 2, 8)),
        ("mpirun t", {"PBS_JOBID": "1", "PBS_NODEFILE": "hosts"}, (2, 2, 4)),
        ("srun t", SLURM, (4, 2, 8)),
        ("srun -n1 t", SLURM, (1, 1, 1)),
        ("srun --ntasks-per-node 2 t", SLURM, (2, 2, 4)),
    ],
)
def test_counts_the_ranks(command, environ, ranks):
    texts = {"hosts": "a\na\nb\nb\n", "a.yaml": "num_processes: 8\nnum_machines: 2\n"}
    assert job_ranks(main(command, environ, **texts), Files(text=texts.get)) == Ranks(*ranks)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('A="x  y"; t $A "$A" \'$A\' \\$A', ["x", "y", "x  y", "$A", "$A"]),
        ('A=(--a "b c"); A+=(d); t "${A[@]}" ${A[2]}', ["--a", "b c", "d", "d"]),
        ('A="a"; A+=" b"; t $A', ["a", "b"]),
        ('N=${N:-4}; t $((N * 2 + 1)) "${M:-a b}"', ["9", "a b"]),
        ("t a\\\nb c \\\n  d > log e", ["ab", "c", "d", "e"]),
        ('t k=["v"] ""  é', ["k=[v]", "", "é"]),
        ("f() { t $2 $1; }; f a b", ["b", "a"]),
        ("A=1; if x; then A=2; fi; t $A $(date) $NEVER_SET", [UNKNOWN] * 3),
        ("A=1; (A=2); t $A", ["1"]),
        ("A=1; for A in 2 3; do t $A; done", [UNKNOWN]),
        ("t ${SLURM_NNODES:-1}", [UNKNOWN]),
    ],
)
def test_expands_as_the_shell_would(script, expected):
    assert words(script) == ["t", *expected]


def test_a_variable_that_doubles_is_given_up_on():
    assert len(words("A=x;" + "A=$A$A;" * 200 + "t $A")[1]) < 100_000


def test_a_script_that_expands_without_end_is_given_up_on():
    reading = read_command(["bash", "-c", "A='" + "a " * 10_000 + "'\n" + "t $A\n" * 10_000], {})
    assert not reading.understood
    assert sum(len(job.words) for job in reading.jobs) < 200_000


def test_sees_into_a_script():
    job = main("srun bash job.sh 4", **{"job.sh": "cd sub\ntorchrun --nproc_per_node $1 t.py\n"})
    assert (job.launcher.value("nproc-per-node"), job.start.place) == ("4", ("job.sh", 2))
    assert job.path("t.py") == "./sub/t.py"


def test_a_script_that_runs_itself_ends():
    assert main("bash job.sh", **{"job.sh": "bash job.sh\n"}).launcher is None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("torchrun --log-dir l[1] -r 3 --tee 1 t.py", [("l[[]1]/*/attempt_*/*/stderr.log", False), ("l[[]1]/*/attempt_*/*/stdout.log", True)]),
        ("torchrun --log-dir l t.py", []),
        ("mpirun -output-filename d:nocopy t", [("d/*/rank.*/std*", False), ("d.prterun-*", False)]),
        ("mpiexec -outfile-pattern o.%r t", [("o.*", False)]),
        ("deepspeed --enable_each_rank_log d t.py", [("d/*_rank*.log", False)]),
        ("srun -o %j-%t.out t", [("7-*.out", False)]),
    ],
)  # fmt: skip
def test_finds_the_ranks_files(command, expected):
    assert [
        (files.glob, files.echoed) for files in describe(shlex.split(command), SLURM).rank_files
    ] == expected


def test_asks_for_a_log_folder_only_when_output_would_be_hidden():
    assert describe(["torchrun", "--redirects", "3", "t.py"], {}).needs_log_dir
    assert not describe(["torchrun", "--tee", "3", "t.py"], {}).needs_log_dir


@pytest.mark.parametrize(
    ("command", "ends"),
    [
        ("torchrun t.py", True),
        ("torchrun --max_restarts 2 t.py", False),
        ("srun -K torchrun t.py", True),
        ("srun t", False),
        ("bash -c 'torchrun t.py; echo done'", False),
        ("python t.py", False),
    ],
)
def test_knows_which_launchers_end_with_a_rank(command, ends):
    assert describe(shlex.split(command), {}).ends_with_a_rank is ends


@pytest.mark.parametrize(
    ("script", "logs"),
    [
        ("python t.py > train.log 2>&1", ["train.log"]),
        ("d=out; cd work; torchrun t.py >$d/o 2> '/e[1]'", ["work/out/o", "/e[[]1]"]),
        ("exec &> all.log; cd work; python t.py", ["all.log"]),
        ("python prepare.py > data.txt; torchrun t.py", []),
        ("python t.py --fold 1 > a; python t.py --fold 2 > b", ["a", "b"]),
        ("nvidia-smi > gpus.txt; python t.py < in.txt", []),
        ("python t.py >> shared.log", []),
        ("python t.py > $(date +%s).log", []),
        ("python t.py > /dev/stderr", []),
        ("python t.py > >(tee log)", []),
    ],
)
def test_finds_the_file_that_a_script_sends_the_output_to(script, logs):
    assert [files.glob for files in describe(["bash", "-c", script], {}).rank_files] == logs


def test_a_job_whose_script_redirects_its_output_is_diagnosed_and_restarted(work):
    job = f"python {TRAIN} --no-torch --out out --steps 9 --fault exception@8 > train.log 2>&1"
    assert (work.guard(["bash", "-c", job]).returncode, work.causes) == (0, ["user-error", "none"])
    assert "injected failure" in (work.run_dir / "attempt-1/output.log").read_text()
