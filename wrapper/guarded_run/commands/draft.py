"""Applies edits to a command, and notes each as a diff."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from zlib import crc32

from msgspec.structs import replace

from guarded_run.commands.command import Files, Job, read_command
from guarded_run.commands.launch import Edit, Launch
from guarded_run.commands.layout import PER_NODE_MAPPING, job_ranks
from guarded_run.commands.options import Call
from guarded_run.commands.ports import rendezvous_port, taken_port
from guarded_run.commands.words import UNKNOWN, Uneditable, Word, insert_words, number, replace_word, shown

_Pick = Callable[[Job], Call | None]


class Draft:
    """A command while it is being corrected. What cannot be edited is still shown in `diff`."""

    def __init__(
        self, argv: Sequence[str], environ: Mapping[str, str], files: Files, copies_dir: str
    ) -> None:
        self.argv = tuple(argv)
        self.env: dict[str, str | None] = {}
        self.open_files: int | None = None
        self.copies: dict[str, str] = {}  # corrected copies of configuration files, by path
        self.diff: list[str] = []
        self.by_hand: str | None = None  # where the user has to make the edit, if the guard cannot
        self.files = replace(files, text=lambda path: self.copies.get(path) or files.text(path))
        self._environ = environ
        self._copies_dir = copies_dir
        self._read()

    @property
    def environ(self) -> dict[str, str]:
        return {name: value for name, value in {**self._environ, **self.env}.items() if value is not None}

    @property
    def variables(self) -> Mapping[str, str]:
        """As the training program gets them."""
        return self.job.context.variables if self.job else self.environ

    def launch(self) -> Launch:
        return Launch(self.argv, dict(self.env), self.open_files)

    def shell_text(self) -> str:
        unset = [word for name, value in self.env.items() if value is None for word in ("-u", name)]
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items() if value is not None]
        words = [*(["env", *unset] if unset else []), *settings, shlex.join(self.argv)]
        return (f"ulimit -Sn {self.open_files}; " if self.open_files else "") + " ".join(words)

    def apply(self, edits: Iterable[Edit]) -> "Draft":
        self.diff, self.by_hand = [], None
        for edit in edits:
            if edit.kind == "variable":
                self._set_variable(edit.name, edit.value)
            elif edit.kind == "open-files":
                self._note(f"ulimit -Sn {edit.name}", f"ulimit -Sn {edit.value}")
                self.open_files = number(edit.value)
            elif edit.kind == "port":
                self._set_port(number(edit.name), edit.value or "")
            elif edit.kind == "layout":
                self._set_layout(int(edit.value or 1), int(edit.name))
            elif edit.kind == "config":
                self._set_config(edit)
            else:
                self._set_option(lambda job: job.program, edit.name, edit.value)
        return self

    def _read(self) -> None:
        self.reading = read_command(self.argv, self.environ, self.files)
        self.job = self.reading.main

    def _note(self, old: str | None, new: str | None) -> None:
        self.diff += [f"{sign} {shown(text)}" for sign, text in (("-", old), ("+", new)) if text is not None]

    def _refuse(self, word: Word | None) -> None:
        place = word.place if word else None
        self.by_hand = self.by_hand or (f"{place[0]}, line {place[1]}" if place else "the command")

    def _rewrite(self, rewrite: Callable[[], tuple[str, ...]], holds: Callable[[Job], bool]) -> bool:
        """Keeps the new command only if reading it again shows the intended effect."""
        before = self.argv
        try:
            self.argv = rewrite()
        except Uneditable:
            return False
        self._read()
        if self.job and holds(self.job):
            return True
        self.argv = before
        self._read()
        return False

    def _set_variable(self, name: str, value: str | None) -> None:
        old = self.variables.get(name)
        word = self.job.context.assigned.get(name) if self.job else None
        self._note(None if old is None else f"{name}={old}", None if value is None else f"{name}={value}")
        if word and old is not None and value is not None:
            text = word.text.removesuffix(old) + value
            if self._rewrite(
                lambda: replace_word(self.argv, word, text),
                lambda job: job.context.variables.get(name) == value,
            ):
                return
        self.env[name] = value
        self._read()
        if self.variables.get(name) != value:
            self._refuse(word)
        elif value is not None:
            self._forward(name)

    def _forward(self, name: str) -> None:
        """Open MPI gives other nodes only the variables that it is told to."""
        mpirun = self.job.wrapper("openmpi") if self.job else None
        if not self.job or not mpirun or job_ranks(self.job, self.files).nodes == 1:
            return
        is_told = any(option.key == "x" and option.value == name for option in mpirun.options)
        if not is_told and self._rewrite(
            lambda: insert_words(self.argv, mpirun.words[-1], ["-x", name]), lambda job: True
        ):
            self._note(None, f"-x {name}")

    def _set_option(self, pick: _Pick, name: str, value: str | None) -> None:
        """`name` is spelled as it would be added: `--name`, or a bare key for Hydra. No value is a flag."""
        call = pick(self.job) if self.job else None
        option = call.find(name) if call else None
        if option and (option.value == value or value is None):
            return
        is_flag = value is None or name.startswith("-")
        added = [name, *([] if value is None else [value])] if is_flag else [f"{name}={value}"]
        if option and option.value is not None:
            self._note(option.written(option.value), option.written(value))
        else:
            self._note(None, " ".join(added))
        if call is None or not call.words:
            self._refuse(None)
            return

        def holds(job: Job) -> bool:
            now = pick(job)
            return now is not None and now.find(name) is not None and now.value(name) == value

        if option and option.value is not None and value is not None:
            word, text = option.word, option.word.text.removesuffix(option.value) + value
            if self._rewrite(lambda: replace_word(self.argv, word, text), holds):
                return
        may_repeat = option is None or call.name not in ("openmpi", "mpich")
        if not (may_repeat and self._rewrite(lambda: insert_words(self.argv, call.words[-1], added), holds)):
            self._refuse(option.word if option else call.words[0])

    def _set_launcher_option(self, launcher: Call, name: str, value: str) -> None:
        self._set_option(lambda job: job.wrapper(launcher.name), name, value)

    def _set_port(self, reported: int | None, new: str) -> None:
        port = taken_port(self.job, reported) if self.job else None
        if self.job is None or port is None or port.call is None:
            self._set_variable("MASTER_PORT", new)
            return
        if port.call is self.job.program:
            self._set_option(lambda job: job.program, port.option, port.host + new)
        else:
            self._set_launcher_option(port.call, port.option, port.host + new)
        if self.by_hand:
            self._try_port_variables(new)

    def _try_port_variables(self, new: str) -> None:
        """A script that the guard may not edit often takes its port from the environment."""
        before = dict(self.env)
        for name in ("MASTER_PORT", "PET_MASTER_PORT", "PORT"):
            self.env = {**before, name: new}
            self._read()
            port = rendezvous_port(self.job) if self.job else None
            if port and port.number == number(new):
                self.diff, self.by_hand = [f"+ {name}={new}"], None
                return
        self.env = before
        self._read()

    def _set_layout(self, per_node: int, nodes: int) -> None:
        launcher = self.job.launcher if self.job else None
        if launcher is None:
            self._refuse(None)
            return
        for name, value in layout_options(launcher, per_node, nodes).items():
            self._set_launcher_option(launcher, name, value)

    def _set_config(self, edit: Edit) -> None:
        from guarded_run.commands.configs import changed_config, read_config
        from guarded_run.commands.options import key_of

        path = self.job.path(self.job.program.value(edit.config_option) or UNKNOWN) if self.job else None
        old = (read_config(path, self.files) or {}).get(key_of(edit.name))
        self._note(None if old is None else f"{edit.name}: {old}", f"{edit.name}: {edit.value}")
        text = changed_config(path, self.files, {edit.name: edit.value or ""}) if path else None
        shown_so_far = list(self.diff)
        if path and text is not None:
            # Named by its content, so that a suggestion never replaces the copy that a running job uses.
            copy = os.path.join(self._copies_dir, f"{crc32(text.encode()):08x}", os.path.basename(path))
            self.copies = {**{name: kept for name, kept in self.copies.items() if name != path}, copy: text}
            self._set_option(lambda job: job.program, edit.config_option, copy)
        self.diff = shown_so_far
        if text is None or self.by_hand:
            self.by_hand = path or "the configuration file"


def layout_options(launcher: Call, per_node: int, nodes: int) -> dict[str, str]:
    each, total = str(per_node), str(per_node * nodes)
    if launcher.name == "torchrun":
        return {"--nproc_per_node": each}
    if launcher.name == "accelerate":
        return {"--num_processes": total}
    if launcher.name == "deepspeed":
        if included := launcher.value("include"):
            hosts = (host.partition(":") for host in included.split("@"))
            slots = (
                (name, (listed or ",".join(map(str, range(per_node)))).split(","))
                for name, _, listed in hosts
            )
            return {"--include": "@".join(f"{name}:{','.join(ids[:per_node])}" for name, ids in slots)}
        return {"--num_gpus": each}
    if launcher.name == "srun":
        return {"--ntasks": total, "--ntasks-per-node": each}  # without --ntasks, SLURM_NTASKS would count
    count = {"-np": total} if launcher.find("np") else {}
    if launcher.name == "mpich":
        return {"-np": total, "-ppn": each}
    if launcher.find("npernode"):
        return {**count, "-npernode": each}
    modifiers = re.sub(rf"{PER_NODE_MAPPING}|^ppr:\d+:\w+|^\w+", "", launcher.value("map-by") or "", count=1)
    return {**count, "--map-by": f"ppr:{each}:node{modifiers}"}
