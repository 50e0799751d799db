"""A command as data: the launchers that it nests, and the program that they start."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from guarded_run.commands import tools
from guarded_run.commands.options import Call, Tool, key_of, read_program, read_tool
from guarded_run.commands.words import UNKNOWN, Budget, Context, Source, Word, words_of

_DEEPEST_SCRIPT = 5
_MOST_WRAPPERS = 20
_PER_TASK = (
    *("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID", "SLURMD_NODENAME"),
    *("RANK", "LOCAL_RANK", "NODE_RANK"),
)
_ONLY_MPICH = (
    "ppn",
    "perhost",
    "genv",
    "genvall",
    "env",
    "hosts",
    "f",
    "l",
    "prepend-rank",
    "outfile-pattern",
)
_ONLY_OPEN_MPI = ("x", "mca", "npernode", "N", "H", "oversubscribe", "allow-run-as-root", "output-filename")
_HOUSEKEEPING = ("hostname", "mkdir", "cp", "rm", "rsync", "tar", "nvidia-smi", "echo", "true", "ls", "sleep")
_TRAINERS = ("litgpt", "trl", "tune", "llamafactory-cli", "axolotl")


class Files(Struct, frozen=True):
    """How this package looks at the user's files. Each function answers None where it cannot."""

    text: Callable[[str], str | None] = lambda path: None
    script: Callable[[str], str | None] = lambda path: None  # its text, if it is a shell script
    real_program: Callable[[str], str | None] = lambda name: None  # after PATH and links


NO_FILES = Files()


class Job(Struct, frozen=True):
    """One command that a shell would run."""

    words: tuple[Word, ...]
    wrappers: tuple[Call, ...]  # outermost first, with the launchers among them
    program: Call
    context: Context  # the program's
    is_python: bool = False
    # The command in the script that the guard is, or would be, put in front of.
    guarded: tuple[tuple[Word, ...], Context] | None = None

    @property
    def launchers(self) -> tuple[Call, ...]:
        return tuple(call for call in self.wrappers if call.name in tools.LAUNCHERS)

    @property
    def launcher(self) -> Call | None:
        """The innermost, which starts the ranks."""
        return self.launchers[-1] if self.launchers else None

    @property
    def start(self) -> Word | None:
        """The word to point the user to."""
        return next(iter((self.launcher or self.program).words), None)

    def wrapper(self, *names: str) -> Call | None:
        return next((call for call in reversed(self.wrappers) if call.name in names), None)

    def path(self, path: str) -> str | None:
        """A path of the job's as the guard can open it."""
        joined = os.path.join(self.context.cwd, path)
        return None if UNKNOWN in joined or "\0" in joined or "://" in joined else joined

    @property
    def weight(self) -> int:
        """How much it looks like training: 0 is not at all."""
        name = os.path.basename(self.program.name)
        if name in _HOUSEKEEPING or self.program.name in ("pip", "-c", "ray"):
            return 0
        direct = {call.name for call in takewhile(lambda call: call.name != "shell", reversed(self.wrappers))}
        is_launched, is_spawned = bool(direct & {*tools.LAUNCHERS}), bool(direct & {*tools.SPAWNERS})
        return 2 * is_launched + is_spawned + (self.is_python or name in _TRAINERS)


class Reading:
    """Every job of a command, with the scripts that it names read in turn."""

    def __init__(self, files: Files = NO_FILES) -> None:
        self.files = files
        self.jobs: list[Job] = []
        self.unexported: list[Word] = []
        self.used: set[str] = set()  # the variables that the scripts read themselves
        self.understood = True
        self._budget = Budget()

    @property
    def main(self) -> Job | None:
        """The training job. None where several could be it."""
        heaviest = max((job.weight for job in self.jobs), default=0)
        candidates = [job for job in self.jobs if job.weight == heaviest]
        return candidates[0] if len(candidates) == 1 else None

    def add_script(
        self, source: Source, arguments: Sequence[str], outer: Job, *, pipefail: bool = False
    ) -> None:
        from guarded_run.commands.shell import read_script

        self._budget.spend(100 + len(source.text) // 10)
        pipefail = pipefail or "pipefail" in source.text.partition("\n")[0][:200]
        script = read_script(source, outer.context, arguments, self._budget, pipefail=pipefail)
        self.unexported += script.unexported
        self.used |= script.used
        self.understood &= script.understood
        for simple in script.commands:
            guarded = outer.guarded or (simple.words, simple.context)
            words = outer.words + simple.words
            self.add(simple.words, replace(outer, words=words, context=simple.context, guarded=guarded))
        if not script.commands and outer.wrappers:
            self.jobs.append(outer)

    def add(self, words: Sequence[Word], job: Job) -> None:
        """Peels wrappers off `words` until the program is left."""
        while words and len(job.wrappers) < _MOST_WRAPPERS:
            name = os.path.basename(words[0].text)
            if name in (*tools.SHELLS, "eval", "source", ".") and self._shell(name, words, job):
                return
            if re.fullmatch(r"python[\d.]*t?", name) or (name == UNKNOWN and _runs_python(words)):
                words, job = _after_python(words), replace(job, is_python=True)
                if words[0].text.startswith("-"):
                    break
                continue
            tool, start = self._tool(name, words)
            if tool is None:
                break
            call = read_tool(tool, words, start)
            rest = words[len(call.words) :]
            rest = rest[tool.operands + (bool(rest) and rest[0].text == "--") :]
            job, words = _enter(job, call, rest)
        if words and not job.is_python and "/" in words[0].text and self._script_file(words, job):
            return
        program = read_program(words[0].text, words) if words else Call("", ())
        self.jobs.append(replace(job, program=program))

    def _tool(self, name: str, words: Sequence[Word]) -> tuple[Tool | None, int]:
        if name.partition(".")[0] in tools.MPI_COMMANDS:
            return self._mpi(words), 1
        if len(words) > 1 and (tool := tools.TOOLS.get(f"{name} {words[1].text}")):
            return tool, 2
        return tools.TOOLS.get(name), 1

    def _mpi(self, words: Sequence[Word]) -> Tool:
        """Both are called mpirun. Their options tell them apart, or else the installed program does."""
        keys = {key_of(option.spelling) for option in read_tool(tools.OPEN_MPI, words, 1).options}
        if keys.intersection(_ONLY_OPEN_MPI):
            return tools.OPEN_MPI
        path = f"{words[0].text} {self.files.real_program(words[0].text)}".lower()
        is_mpich = keys.intersection(_ONLY_MPICH) or re.search("hydra|mpich|intel|pals", path)
        return tools.MPICH if is_mpich else tools.OPEN_MPI

    def _shell(self, name: str, words: Sequence[Word], job: Job) -> bool:
        call = read_tool(tools.SHELL, words, 1)
        rest = [word for index, word in enumerate(words[len(call.words) :]) if index or word.text != "--"]
        if not rest or self._too_deep(job):
            return False
        job = replace(job, wrappers=(*job.wrappers, call), program=read_program(name, words), is_python=False)
        pipefail = call.value("o") == "pipefail"
        if name == "eval":
            joined = Word(" ".join(word.text for word in rest), rest[0].position, rest[0].source)
            self.add_script(Source(joined.text, holder=joined), [UNKNOWN], job)
        elif call.find("c"):
            arguments = [word.text for word in rest[2:]]
            self.add_script(Source(rest[0].text, holder=rest[0]), arguments, job, pipefail=pipefail)
        else:
            return name in tools.SHELLS and self._script_file(rest, job, self.files.text, pipefail=pipefail)
        return True

    def _script_file(
        self,
        words: Sequence[Word],
        job: Job,
        read: Callable[[str], str | None] | None = None,
        *,
        pipefail: bool = False,
    ) -> bool:
        path = job.path(words[0].text)
        text = (read or self.files.script)(path) if path and not self._too_deep(job) else None
        if text is None:
            return False
        if read is None:
            job = replace(job, wrappers=(*job.wrappers, Call("shell", tuple(words[:1]))))
        job = replace(job, program=read_program(words[0].text, words))
        self.add_script(Source(text, path), [word.text for word in words[1:]], job, pipefail=pipefail)
        return True

    def _too_deep(self, job: Job) -> bool:
        depth = sum(call.name == "shell" for call in job.wrappers)
        return depth >= _DEEPEST_SCRIPT or self._budget.left <= 0


def read_command(argv: Sequence[str], environ: Mapping[str, str], files: Files = NO_FILES) -> Reading:
    reading, words = Reading(files), words_of(argv)
    context = Context(dict(environ))
    reading.add(words, Job(words, (), Call("", ()), context, guarded=(words, context)))
    return reading


def read_job_script(source: Source, environ: Mapping[str, str], files: Files = NO_FILES) -> Reading:
    reading = Reading(files)
    reading.add_script(source, [UNKNOWN], Job((), (), Call("", ()), Context(dict(environ))))
    return reading


def _runs_python(words: Sequence[Word]) -> bool:
    """As `$PYTHON -m module` does."""
    return len(words) > 1 and (words[1].text in ("-m", "-u") or words[1].text.endswith(".py"))


def _after_python(words: Sequence[Word]) -> Sequence[Word]:
    """From the script or the module on. For `-c` and the like, from that option on."""
    options = read_tool(tools.PYTHON, words, 1)
    for option in options.options:
        if option.key in ("m", "c"):
            index = next(index for index, word in enumerate(words) if word is option.word)
            name = option.value if option.key == "m" else None
            return [replace(option.word, text=name or "-c"), *words[index + 1 :]]
    return words[len(options.words) :] or [replace(words[-1], text="-")]


def _enter(job: Job, call: Call, rest: Sequence[Word]) -> tuple[Job, Sequence[Word]]:
    """The job as it is inside a wrapper."""
    variables, assigned = dict(job.context.variables), dict(job.context.assigned)
    exports = call.value("export") if call.name == "srun" else None
    if call.find("ignore-environment", "cleanenv", "containall", "genvnone", "envnone"):
        variables = {}
    elif exports and not re.search(rf"(?i)\ball\b|{UNKNOWN}", exports):
        kept = exports.split(",")
        variables = {name: value for name, value in variables.items() if name in kept or "SLURM" in name}
    for item in (exports or "").split(","):
        name, equals, value = item.partition("=")
        if equals:
            variables[name] = value
    settings = []
    while call.name in ("env", "time") and rest and "=" in rest[0].text:
        settings.append((rest[0].text, rest[0]))
        rest = rest[1:]
    for option in call.options:
        if option.key == "unset":
            variables.pop(option.value or "", None)
        elif option.key in ("genv", "env") and call.name == "mpich":
            settings.append((f"{option.first_value}={option.value}", option.word))
        elif (call.name, option.key) in (("openmpi", "x"), ("container", "env")):
            settings.append((option.value or "", option.word))
    for text, word in settings:
        name, equals, value = text.partition("=")
        if equals:
            variables[name], assigned[name] = value, word
    if call.name in tools.LAUNCHERS:
        variables |= dict.fromkeys(_PER_TASK, UNKNOWN)
    cwd = os.path.join(job.context.cwd, call.value("chdir", "wdir") or "").rstrip("/")
    context = replace(job.context, variables=variables, assigned=assigned, cwd=cwd)
    starts_python = call.name in tools.SPAWNERS and not call.find("no-python")
    is_python = starts_python or (call.name == "uv" and bool(call.find("module")))
    guarded = (tuple(rest), context) if call.name == "guarded-run" else job.guarded
    return replace(
        job, wrappers=(*job.wrappers, call), context=context, is_python=is_python, guarded=guarded
    ), rest
