"""Turns the shell's syntax nodes into words, as far as that can be done without running anything."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from guarded_run.commands.words import UNKNOWN, Budget, Piece, Source, Word, number

if TYPE_CHECKING:
    from tree_sitter import Node

Values = dict[str, tuple[str, ...]]  # a plain variable is an array of one; "@" holds the arguments

_LONGEST_VALUE = 32_000  # a script that doubles a variable in a loop must not fill the memory
_BREAK = Piece("\0")  # between two words that one expansion gives
_COMPUTED = ("command_substitution", "process_substitution", "brace_expression", "ansi_c_string")
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", *_COMPUTED)
_PARAMETER = r"(?s)\$\{?(\w+|[@*])(?:\[([@*]|\d{1,4})\])?(?:(:?[-=?])(.*)\}|\})?"
_SET_BY_SCHEDULER = ("SLURM_", "PBS_", "LSB_", "OMPI_", "PMI_", "_CONDOR_")
_ESCAPE = {"": r"(?s)\\.", '"': r'\\[\\"$`\n]'}


class Expander:
    def __init__(self, source: Source, values: Values, budget: Budget) -> None:
        self.budget = budget
        self.source = source
        self.values = values
        self.used: set[str] = set()

    def text(self, node: Node) -> str:
        return self.source.text[node.start_byte : node.end_byte]

    def words(self, nodes: Sequence[Node]) -> list[Word]:
        words = []
        for group in self._joined(nodes):
            fields: list[list[Piece]] = [[]]
            for piece in (piece for node in group for piece in self._pieces(node, split=True)):
                if piece is _BREAK:
                    fields.append([])
                else:
                    fields[-1].append(piece)
            fields = [field for field in fields if field]
            start, end = group[0].start_byte, group[-1].end_byte
            words += [self._word(field, start, end if field is fields[-1] else None) for field in fields]
        return words

    def assignment(self, name: str, node: Node, value: Node | None) -> Word:
        """The word NAME=value, which the shell does not split."""
        pieces = [Piece(f"{name}=")]
        pieces += self._pieces(value, split=False) if value else [Piece("", (node.end_byte, node.end_byte))]
        spaced = [Piece(" ") if piece is _BREAK else piece for piece in pieces]
        return self._word(spaced, node.start_byte, node.end_byte)

    def _word(self, pieces: list[Piece], start: int, end: int | None) -> Word:
        return Word("".join(piece.text for piece in pieces), start, self.source, tuple(pieces), end)

    def _joined(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """The grammar ends a word at a line continuation, and at some brackets. The shell does not."""
        groups: list[list[Node]] = []
        for node in nodes:
            if groups and self.source.text[groups[-1][-1].end_byte : node.start_byte] in ("", "\\\n"):
                groups[-1].append(node)
            else:
                groups.append([node])
        return groups

    def _pieces(self, node: Node, *, split: bool) -> Iterator[Piece]:
        start, end = node.start_byte, node.end_byte
        if node.type in ("concatenation", "command_name"):
            for child in node.children:
                yield from self._pieces(child, split=split)
        elif node.type == "raw_string":
            yield Piece(self.source.text[start + 1 : end - 1], (start + 1, end - 1), "'")
        elif node.type == "string":
            yield from self._string(node)
        elif node.type in _EXPANSIONS:
            yield from self._expansion(node, start, "", split=split)
        elif self.text(node).startswith("~/") and self.source.text[start - 1 : start] in " \t\n=":
            yield Piece(self._lookup("HOME")[0], (start, start + 1))
            yield from self._literal(start + 1, end, "")
        else:
            yield from self._literal(start, end, "")

    def _string(self, node: Node) -> Iterator[Piece]:
        position, end = node.start_byte + 1, node.end_byte - 1
        if position == end:
            yield Piece("", (end, end), '"')
        for child in node.children:
            if child.type in _EXPANSIONS:
                start = child.end_byte - len(self.text(child).lstrip(" \t\n\\"))  # it may include blanks
                yield from self._literal(position, start, '"')
                yield from self._expansion(child, start, '"', split=False)
                position = child.end_byte
        yield from self._literal(position, end, '"')

    def _literal(self, start: int, end: int, quote: str) -> Iterator[Piece]:
        text = self.source.text
        for escape in re.compile(_ESCAPE[quote]).finditer(text, start, end):
            if start < escape.start():
                yield Piece(text[start : escape.start()], (start, escape.start()), quote)
            if escape[0] != "\\\n":
                yield Piece(escape[0][1], escape.span(), quote)
            start = escape.end()
        if start < end:
            yield Piece(text[start:end], (start, end), quote)

    def _expansion(self, node: Node, start: int, quote: str, *, split: bool) -> Iterator[Piece]:
        values = self._evaluate(node, self.source.text[start : node.end_byte])
        if sum(map(len, values)) + len(values) > _LONGEST_VALUE:
            values = (UNKNOWN,)
        if split:
            values = tuple(re.split(r"[ \t\n]+", " ".join(values)))
        if not self.budget.spend(len(values)):
            values = (UNKNOWN,)
        for index, value in enumerate(values):
            if index:
                yield _BREAK
            if value or not split:
                yield Piece(value, (start, node.end_byte) if len(values) == 1 else None, quote)

    def _evaluate(self, node: Node, text: str) -> tuple[str, ...]:
        if node.type == "arithmetic_expansion":
            result = self._arithmetic(node)
            return (UNKNOWN if result is None else str(result),)
        if text in ("$(pwd)", "`pwd`"):
            return self._lookup("PWD")
        match = re.fullmatch(_PARAMETER, text)
        if match is None:
            self.used.update(re.findall(r"\$\{?[#!]?(\w+)", text))
            return (UNKNOWN,)
        name, index, operator = match[1], match[2], match[3] or ""
        is_empty = self.values.get(name) == ("",) and ":" in operator
        if operator[-1:] in ("-", "=") and (is_empty or self._is_unset(name)):
            self.used.add(name)
            return self._default(node, name, assign=operator.endswith("="))
        values = self._lookup("@" if name == "*" else name)
        if "*" in (name, index):
            return (" ".join(values),)
        return values if "@" in (name, index) else (values[int(index or 0) :] or ("",))[:1]

    def _default(self, node: Node, name: str, *, assign: bool) -> tuple[str, ...]:
        parts = (piece for child in node.named_children[1:] for piece in self._pieces(child, split=False))
        value = ("".join(" " if piece is _BREAK else piece.text for piece in parts),)
        if assign:
            self.values[name] = value
        return value

    def _is_unset(self, name: str) -> bool:
        position = number(name)
        if position is not None:
            arguments = self.values["@"]
            return position > len(arguments) and UNKNOWN not in arguments
        return name not in self.values and not name.startswith(_SET_BY_SCHEDULER)

    def _lookup(self, name: str) -> tuple[str, ...]:
        self.used.add(name)
        if position := number(name):
            return self.values["@"][position - 1 : position] or (UNKNOWN,)
        return self.values.get(name, (UNKNOWN,))

    def _arithmetic(self, node: Node) -> int | None:
        children = node.named_children
        if node.type == "binary_expression" and len(children) == 2:
            left, right = self._arithmetic(children[0]), self._arithmetic(children[1])
            if left is None or not right:
                return None
            results = {"+": left + right, "-": left - right, "*": left * right, "%": left % right}
            return {**results, "/": left // right}.get(node.children[1].type)
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and len(children) == 1:
            return self._arithmetic(children[0])
        if node.type == "variable_name":
            return number("".join(self._lookup(self.text(node))))
        if node.type in ("simple_expansion", "expansion"):
            return number("".join(self._evaluate(node, self.text(node))))
        return number(self.text(node))
