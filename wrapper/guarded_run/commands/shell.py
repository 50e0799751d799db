"""Reads shell text with tree-sitter and follows its variables. Nothing is ever run."""

import os
import re
from collections.abc import Iterable, Sequence

import tree_sitter_bash
from msgspec import Struct
from tree_sitter import Language, Node, Parser

from guarded_run.commands.expansion import Expander, Values
from guarded_run.commands.words import UNKNOWN, Budget, Context, Source, Word

_DEEPEST_CALL = 6
_BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_item", "while_statement", "do_group")
_CHANGED_BY_RUNNING = ("RANDOM", "SECONDS", "HOSTNAME", "OLDPWD")


class Simple(Struct, frozen=True):
    words: tuple[Word, ...]
    context: Context


class Script(Struct, frozen=True):
    commands: tuple[Simple, ...] = ()
    unexported: tuple[Word, ...] = ()  # assignments that neither the script nor its commands can see used
    used: frozenset[str] = frozenset()  # the variables that it reads itself
    understood: bool = True


def read_script(
    source: Source, context: Context, arguments: Sequence[str], budget: Budget, *, pipefail: bool
) -> Script:
    # One byte for each character, so that the tree's offsets are those of the text.
    # The grammar rejects a continuation at the very end, which the shell allows.
    stand_in = re.sub(r"[^\x01-\x7f]", "%", re.sub(r"(?<!\\)\\\n\s*\Z", "", source.text)).encode()
    root = Parser(Language(tree_sitter_bash.language())).parse(stand_in).root_node
    reader = _Reader(source, context, arguments, budget, pipefail)
    try:
        reader.visit(root)
    except RecursionError:
        return Script(understood=False)
    used = reader.expander.used
    unexported = (word for name, word in reader.assigned.items() if name not in reader.ever_exported | used)
    understood = not root.has_error and budget.left > 0
    return Script(tuple(reader.commands), tuple(unexported), frozenset(used), understood)


class _Reader:
    def __init__(
        self, source: Source, context: Context, arguments: Sequence[str], budget: Budget, pipefail: bool
    ) -> None:
        self.values: Values = {name: (value,) for name, value in context.variables.items()}
        self.values |= dict.fromkeys(_CHANGED_BY_RUNNING, (UNKNOWN,))
        self.values |= {"@": tuple(arguments), "PWD": (context.cwd or ".",)}
        self.expander = Expander(source, self.values, budget)
        self.exported = set(context.variables)
        self.ever_exported = set(context.variables)
        self.assigned = dict(context.assigned)
        self.functions: dict[str, Node] = {}
        self.commands: list[Simple] = []
        self.conditional = context.conditional
        self.piped = context.piped
        self.logs = context.logs
        self.pipefail = pipefail or "PIPESTATUS" in source.text
        self.exports_all = False
        self.depth = 0

    def visit(self, node: Node, more: Sequence[Node] = ()) -> None:
        """`more` holds arguments that were written after a redirection."""
        if not self.expander.budget.spend(2 + len(self.values) // 20):  # a command copies the variables
            return
        children = node.named_children
        if node.type == "command":
            self._command(node, more)
        elif node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "declaration_command":
            self._declare(node)
        elif node.type == "unset_command":
            self._unset(word.text for word in self.expander.words(children))
        elif node.type == "redirected_statement":
            self._redirected(node)
        elif node.type == "pipeline":
            self._pipeline(children, more)
        elif node.type == "list" and len(children) > 1:
            self._list(node, more)
        elif node.type == "function_definition":
            self.functions[self.expander.text(children[0])] = children[-1]
        elif node.type == "for_statement":
            self.expander.words(node.children_by_field_name("value"))
            self.values[self.expander.text(children[0])] = (UNKNOWN,)
            self.visit(children[-1])
        elif node.type in (*_BRANCHES, "subshell"):
            self._branch(children, certain=node.type == "subshell")
        elif node.type in ("simple_expansion", "expansion"):
            self.expander.words([node])
        else:
            for child in children:
                self.visit(child)

    def _redirected(self, node: Node) -> None:
        redirects = node.children_by_field_name("redirect")
        late = [word for part in redirects for word in part.children_by_field_name("destination")[1:]]
        if body := node.child_by_field_name("body"):
            outer = self.logs
            self.logs += tuple(log for redirect in redirects if (log := self._log(redirect)))
            self.visit(body, late)
            if self.expander.text(body) != "exec":  # which redirects the rest of the script
                self.logs = outer
        for redirect in redirects:
            if redirect.type == "heredoc_redirect":
                self.expander.used.update(re.findall(r"\$\{?(\w+)", self.expander.text(redirect)))

    def _log(self, redirect: Node) -> str | None:
        """Not a file that is appended to: other jobs may write there too."""
        if not re.match(r"[12&]?>(?![>&])", self.expander.text(redirect)):
            return None
        words = self.expander.words(redirect.children_by_field_name("destination")[:1])
        return os.path.join("".join(self.values["PWD"]), words[0].text) if len(words) == 1 else None

    def _pipeline(self, stages: Sequence[Node], more: Sequence[Node]) -> None:
        outer = self.piped
        self.piped = outer or not self.pipefail
        for stage in stages[:-1]:
            self.visit(stage)
        self.piped = outer
        self.visit(stages[-1], more)

    def _list(self, node: Node, more: Sequence[Node]) -> None:
        first, last = node.named_children[0], node.named_children[-1]
        piped = self.piped
        # The grammar reads `a && b 2>&1 | c` as if the pipe took both commands' output.
        self.piped &= node.parent is None or node.parent.type not in ("redirected_statement", "pipeline")
        self.visit(first)
        self.piped = piped
        after_test = first.type == "test_command" or self.expander.text(first).startswith("test ")
        if after_test or any(child.type == "||" for child in node.children):
            self._branch([last], certain=False)
        else:
            self.visit(last, more)

    def _branch(self, nodes: Sequence[Node], *, certain: bool) -> None:
        """What a branch sets is known inside it, and unknown afterwards. A subshell's is forgotten."""
        before, outer = dict(self.values), self.conditional
        self.conditional = outer or not certain
        for node in nodes:
            if node.type in ("elif_clause", "else_clause"):
                self._doubt(before)
            self.visit(node)
        self.conditional = outer
        self._doubt(before)
        if certain:
            self.values.update(before)

    def _doubt(self, before: Values) -> None:
        self.values.update({name: (UNKNOWN,) for name, now in self.values.items() if before.get(name) != now})

    def _assignment(self, node: Node) -> tuple[str, Word]:
        name = self.expander.text(node.children[0])
        return name, self.expander.assignment(name, node, node.child_by_field_name("value"))

    def _assign(self, node: Node) -> str:
        name, value = self.expander.text(node.children[0]), node.child_by_field_name("value")
        appends = any(child.type == "+=" for child in node.children)
        old = self.values.get(name, ()) if appends else ()
        if "[" in name:
            self.values[name.partition("[")[0]] = (UNKNOWN,)
        elif value is not None and value.type == "array":
            items = [child for child in value.named_children if child.type != "comment"]
            self.values[name] = (*old, *(word.text for word in self.expander.words(items)))
        else:
            word = self._assignment(node)[1]
            self.values[name] = ("".join(old[:1]) + word.text[len(name) + 1 :],)
            self.assigned[name] = word
            if self.exports_all:
                self._export(name)
        return name

    def _declare(self, node: Node) -> None:
        exports = node.children[0].type == "export"
        for child in node.named_children:
            text = self.expander.text(child)
            if child.type == "variable_assignment":
                text = self._assign(child)
            elif text.startswith("-"):
                exports = exports or "x" in text
                continue
            elif child.type != "variable_name":
                text = self._assign_word(child)
            if exports:
                self._export(text)

    def _assign_word(self, node: Node) -> str:
        """`export "NAME=value"`."""
        name = ""
        for word in self.expander.words([node]):
            name, equals, value = word.text.partition("=")
            if equals:
                self.values[name], self.assigned[name] = (value,), word
        return name

    def _export(self, name: str) -> None:
        self.exported.add(name)
        self.ever_exported.add(name)

    def _unset(self, names: Iterable[str]) -> None:
        for name in names:
            if name.isidentifier():
                self.values[name] = ("",)
                self.exported.discard(name)
                self.assigned.pop(name, None)

    def _command(self, node: Node, more: Sequence[Node]) -> None:
        used = set(self.expander.used)
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more]
        words = self.expander.words(nodes)
        own = dict(self._assignment(child) for child in node.children if child.type == "variable_assignment")
        name, *arguments = [word.text for word in words] or [""]
        if name in ("echo", "printf"):
            if not self.piped:
                self.expander.used = used  # printing a variable does not bring it to the job
        elif name in self.functions:
            self._call(self.functions[name], arguments)
        elif name and not self._builtin(name, arguments):
            self.commands.append(Simple(tuple(words), self._context(own)))

    def _context(self, own: dict[str, Word]) -> Context:
        variables = {name: "".join(self.values[name][:1]) for name in self.exported if name in self.values}
        variables |= {name: word.text[len(name) + 1 :] for name, word in own.items()}
        assigned = {name: word for name, word in self.assigned.items() if name in self.exported} | own
        cwd = "".join(self.values["PWD"])
        return Context(
            variables, assigned, "" if cwd == "." else cwd, self.conditional, self.piped, self.logs
        )

    def _call(self, body: Node, arguments: Sequence[str]) -> None:
        if self.depth < _DEEPEST_CALL:
            outer, self.values["@"] = self.values["@"], tuple(arguments)
            self.depth += 1
            self.visit(body)
            self.depth -= 1
            self.values["@"] = outer

    def _builtin(self, name: str, arguments: Sequence[str]) -> bool:
        if name in ("cd", "pushd", "popd"):
            target = arguments[-1] if arguments and arguments[-1] != "-" else UNKNOWN
            self.values["PWD"] = (os.path.join("".join(self.values["PWD"]), target),)
        elif name == "set":
            for before, argument in zip(["", *arguments], arguments, strict=False):
                if argument == "pipefail":
                    self.pipefail = before.startswith("-")
                elif argument == "allexport" or re.fullmatch(r"[-+]\w*a\w*", argument):
                    self.exports_all = (before if argument == "allexport" else argument).startswith("-")
                elif argument == "--":
                    self.values["@"] = (UNKNOWN,)
        elif name == "shift":
            known = not arguments and UNKNOWN not in self.values["@"]
            self.values["@"] = self.values["@"][1:] if known else (UNKNOWN,)
        elif name in ("read", "let", "mapfile", "readarray", "getopts"):
            self.values.update({argument.partition("=")[0]: (UNKNOWN,) for argument in arguments})
        else:
            return False
        return True
