# ruff: noqa: E501  (one case a line)
import shlex
import subprocess

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from guarded_run.commands.checks.everything import check
from guarded_run.commands.checks.findings import Machine
from guarded_run.commands.checks.job_files import read_job_file
from guarded_run.commands.command import NO_FILES, Files, read_command
from guarded_run.commands.draft import Draft
from guarded_run.commands.launch import Edit
from guarded_run.commands.outputs import describe
from guarded_run.commands.words import UNKNOWN

PORT = Edit("port", "", "20001")
LAYOUT = Edit("layout", "2", "4")


def edited(command, *edits, environ=None, **texts):
    argv = shlex.split(command) if isinstance(command, str) else command
    return Draft(argv, environ or {}, Files(text=texts.get), "/copies").apply(edits)


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        ("torchrun --master-port=1 t.py --master_port 1", PORT, "torchrun --master-port=20001 t.py --master_port 1"),
        ("torchrun --nproc 2 t.py", PORT, "torchrun --nproc 2 --master_port 20001 t.py"),
        ("torchrun --rdzv_endpoint h:9 t.py", PORT, "torchrun --rdzv_endpoint h:20001 t.py"),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint=h t.py", PORT, "torchrun --rdzv-backend c10d --rdzv-endpoint=h:20001 t.py"),
        ("accelerate launch t.py", PORT, "accelerate launch --main_process_port 20001 t.py"),
        ("deepspeed --master_port 1 t.py", PORT, "deepspeed --master_port 20001 t.py"),
        ("python t.py --dist-url tcp://h:9", PORT, "python t.py --dist-url tcp://h:20001"),
        ("env MASTER_PORT=1 srun python t.py", PORT, "env MASTER_PORT=20001 srun python t.py"),
        ("torchrun t.py --port 77", Edit("port", "77", "20001"), "torchrun t.py --port 20001"),
        ("mpirun -report-bindings t", LAYOUT, "mpirun -report-bindings --map-by ppr:4:node t"),
        ("mpirun -n 96 -map-by core:PE=2 t", LAYOUT, "mpirun -n 8 -map-by ppr:4:node:PE=2 t"),
        ("mpirun -N 48 t", LAYOUT, "mpirun -N 4 t"),
        ("mpiexec -ppn 48 t", LAYOUT, "mpiexec -ppn 4 -np 8 t"),
        ("srun -n96 t", LAYOUT, "srun -n8 --ntasks-per-node 4 t"),
        ("srun -n2 torchrun --nproc_per_node 8 t.py", LAYOUT, "srun -n2 torchrun --nproc_per_node 4 t.py"),
        ("deepspeed -i a:0,1,2,3,4 t.py", LAYOUT, "deepspeed -i a:0,1,2,3 t.py"),
        ("python t.py ++a.b_c=8 x=1", Edit("option", "a.b_c", "4"), "python t.py ++a.b_c=4 x=1"),
        ("python t.py x=1", Edit("option", "a.b", "4"), "python t.py x=1 a.b=4"),
        ("python t.py --a-b 1 --a_b 2", Edit("option", "--a_b", "4"), "python t.py --a-b 1 --a_b 4"),
        ("mpirun -H a,b t", Edit("variable", "A", "1"), "mpirun -H a,b -x A t"),
        ("mpirun -x A=0 t", Edit("variable", "A", "1"), "mpirun -x A=1 t"),
    ],
)  # fmt: skip
def test_an_edit_changes_only_its_own_word(before, edit, after):
    draft = edited(before, edit)
    assert (" ".join(draft.argv), draft.by_hand) == (after, None)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torchrun  --master_port '1' \\\n  t.py \"a b\" # c", "torchrun  --master_port '20001' \\\n  t.py \"a b\" # c"),
        ('torchrun --rdzv_endpoint "$(hostname):$P" t.py | tee é', 'torchrun --rdzv_endpoint "$(hostname):20001" t.py | tee é'),
        ("A='--master_port 1 -m'; torchrun $A t", "A='--master_port 1 -m'; torchrun $A --master_port 20001 t"),
        ("export MASTER_PORT=1; python t.py", "export MASTER_PORT=20001; python t.py"),
        ('srun sh -c "torchrun --node_rank \\$SLURM_NODEID --master_port=1 t.py"', 'srun sh -c "torchrun --node_rank \\$SLURM_NODEID --master_port=20001 t.py"'),
    ],
)  # fmt: skip
def test_an_edit_inside_bash_c_keeps_the_quoting(before, after):
    assert edited(["bash", "-c", before], PORT, environ={"P": "1"}).argv == ("bash", "-c", after)


def test_a_script_is_never_edited_and_the_edit_is_shown():
    draft = edited("bash job.sh", PORT, **{"job.sh": "set -e\ntorchrun --master_port 1 t.py\n"})
    assert (draft.argv, draft.env, draft.by_hand) == (("bash", "job.sh"), {}, "job.sh, line 2")
    assert draft.diff == ["- --master_port 1", "+ --master_port 20001"]


@pytest.mark.parametrize(
    ("script", "variable"),
    [("torchrun --master_port ${MASTER_PORT:-1} t.py", "MASTER_PORT"), ("torchrun t.py", "PET_MASTER_PORT")],
)
def test_a_script_gets_its_port_through_the_environment(script, variable):
    draft = edited("bash job.sh", PORT, **{"job.sh": script})
    assert (draft.env, draft.by_hand) == ({variable: "20001"}, None)


def test_a_variable_that_the_script_sets_cannot_be_corrected():
    draft = edited("bash job.sh", Edit("variable", "A", "1"), **{"job.sh": "export A=0\npython t.py"})
    assert draft.by_hand == "job.sh, line 1"


def test_a_configuration_is_corrected_in_a_copy():
    draft = edited(
        "python t.py --c a.yaml", Edit("config", "x.y", "4", "--c"), **{"a.yaml": "x: {y: 8, z: 1}"}
    )
    assert draft.argv[-1].startswith("/copies/")
    assert draft.diff == ["- x.y: 8", "+ x.y: 4"]
    assert draft.copies == {draft.argv[-1]: "x:\n  y: 4\n  z: 1\n"}


TEXT = st.text(st.characters(codec="utf-8", exclude_characters=f"\0{UNKNOWN}"), max_size=8)
SHELLISH = st.lists(
    st.sampled_from([*"'\"\\$`;|&<>(){}[]*?!#~= \n\té", "a", "$(touch x)", "--"]), max_size=8
).map("".join)
VALUES = TEXT | SHELLISH
SHOW = """show() { printf '%s\\0' "$@"; }; """


def as_bash_reads(script):
    done = subprocess.run(["bash", "-c", script], capture_output=True, check=True)
    assert done.stderr == b""
    return done.stdout.decode().split("\0")[:-1]


def in_double_quotes(text):
    return '"' + "".join("\\" + char if char in '\\"$`' else char for char in text) + '"'


QUOTINGS = st.sampled_from([shlex.quote, in_double_quotes])


@given(st.lists(VALUES, max_size=6))
def test_printing_a_command_loses_nothing(arguments):
    draft = edited(["show", "first", *arguments])
    assert draft.argv == ("show", "first", *arguments)
    assert as_bash_reads(SHOW + draft.shell_text()) == ["first", *arguments]


@given(st.lists(st.tuples(VALUES, QUOTINGS), max_size=6))
def test_parsing_a_command_loses_nothing(arguments):
    script = " ".join(["show", *(quote(text) for text, quote in arguments)])
    job = read_command(["bash", "-c", script], {}).main
    assert [word.text for word in job.program.words] == ["show", *(text for text, _ in arguments)]


@given(VALUES, QUOTINGS, QUOTINGS, st.booleans(), st.booleans())
def test_no_value_becomes_shell_syntax(value, inner, outer, is_there, is_nested):
    """Checkpoint names, the only text of a job's making in a command, are such values."""
    assume(not value.startswith("-"))
    script = f"printf '%s\\0' {inner('a b')}" + (f" --path {inner('old one')}" if is_there else "")
    script = script.replace("printf", "/usr/bin/printf")
    draft = edited(
        ["bash", "-c", f"sh -c {outer(script)}" if is_nested else script], Edit("option", "--path", value)
    )
    assert draft.by_hand is None
    assert as_bash_reads(draft.shell_text()) == ["a b", "--path", value]


FRAGMENTS = [
    *("torchrun", "srun", "mpirun", "python", "-m", "bash", "-c", "env", "eval", "accelerate launch", "deepspeed"),
    *("--nproc_per_node", "--devices", "-np", "-x", "--mca", "-N", "0", "2", "t.py", "--", "A=", "export", "tee"),
    *("$A", "${A:-", "}", "$((", "))", "$(", ")", "(", "'", '"', "\\\n", "\n", ";", "|", "&&", "<<E", "E", ">"),
    *("if", "then", "fi", "for", "in", "do", "done", "f()", "{", "#SBATCH", "#PBS -l", "timeout", "-o", "%t", "é"),
]  # fmt: skip


@given(st.lists(st.sampled_from(FRAGMENTS) | TEXT, max_size=14), st.sampled_from([" ", ""]))
def test_nothing_crashes_the_readers(fragments, separator):
    script = separator.join(fragments)
    for argv in (["bash", "-c", script], fragments or ["true"]):
        describe(argv, {})
        check(edited(argv, PORT, LAYOUT, Edit("variable", "A", "1")).reading, Machine())
    _, reading, _ = read_job_file(script, "job.sh", {}, NO_FILES)
    assert all(finding.message for finding in check(reading, Machine()))
