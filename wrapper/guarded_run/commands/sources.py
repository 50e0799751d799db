"""What a training script does with its options, read from its syntax. The script is never run."""

import ast
import warnings
from collections import defaultdict
from functools import lru_cache
from itertools import islice, product

from msgspec import Struct

from guarded_run.commands.options import key_of
from guarded_run.commands.words import UNKNOWN

OPTION_MARK = "\0"  # around an option's destination, in a value that is built from it
_DATACLASS_PARSERS = frozenset({"HfArgumentParser", "TrlParser"})
_SAME_VALUE = ("str", "int", "Path", "fspath", "abspath", "expanduser", "resolve", "absolute")
_DEEPEST_FLOW = 6
_MOST_VALUES = 8


class Argument(Struct, frozen=True):
    """An option that the script declares."""

    spelling: str
    default: str | None = None
    is_flag: bool = False


class Script:
    def __init__(self, tree: ast.AST) -> None:
        self.names: set[str] = set()
        self.arguments: dict[str, Argument] = {}  # by destination
        self.overridden: set[str] = set()  # attributes and fields to which it gives a value of its own
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        self._calls: list[ast.Call] = []
        for node in ast.walk(tree):
            self._note(node)

    def argument(self, destination: str) -> Argument | None:
        """A dataclass parser makes an option of every field."""
        implied = Argument(f"--{destination}") if self.names & _DATACLASS_PARSERS else None
        return self.arguments.get(destination, implied)

    def declaring(self, option: str) -> Argument | None:
        spelled = (known for known in self.arguments.values() if key_of(known.spelling) == key_of(option))
        return next(spelled, None) or self.argument(key_of(option).replace("-", "_"))

    def values(self, parameter: str) -> list[str]:
        """What may be passed as `function(keyword)`, or as `(keyword)` to any function.

        `function(keyword?)` may also be passed as the first argument.
        """
        function, _, keyword = parameter.rstrip(")").partition("(")
        found: list[str] = []
        for call in self._calls:
            if not function or _name(call.func) == function:
                given = [item.value for item in call.keywords if item.arg == keyword.rstrip("?")]
                for node in given or (call.args[:1] if keyword.endswith("?") else []):
                    found += self._values(node, 0)
        return [value for value in dict.fromkeys(found) if value != "None"]

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self.names.add(_name(node))
        elif isinstance(node, ast.alias | ast.ImportFrom):
            self.names.update((node.name if isinstance(node, ast.alias) else node.module or "").split("."))
        elif isinstance(node, ast.keyword):
            self.names.add(node.arg or "")
        elif isinstance(node, ast.Call):
            self._calls.append(node)
            if _name(node.func) in ("add_argument", "option"):
                self._declare(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    self._assigned[target.id].append(node.value)
                if isinstance(node, ast.AnnAssign) or _is_foreign_attribute(target):
                    self.overridden.add(key_of(_name(target)))

    def _declare(self, call: ast.Call) -> None:
        spellings = [text for text in map(_constant, call.args) if text.startswith("--")]
        keywords = {item.arg: _constant(item.value) for item in call.keywords}
        if spellings:
            default = keywords.get("default", "None")
            is_flag = keywords.get("action") == "store_true" or keywords.get("is_flag") == "True"
            destination = keywords.get("dest") or spellings[0][2:].replace("-", "_")
            self.arguments[destination] = Argument(
                spellings[0], None if default == "None" else default, is_flag
            )

    def _values(self, node: ast.expr, depth: int) -> list[str]:
        if depth > _DEEPEST_FLOW:
            return [UNKNOWN]
        if isinstance(node, ast.Name) and node.id in self._assigned:
            return self._either(self._assigned[node.id], depth)
        if isinstance(node, ast.Name | ast.Attribute):
            name = _name(node)
            is_option = name in self.arguments or (isinstance(node, ast.Attribute) and self.argument(name))
            return [f"{OPTION_MARK}{name}{OPTION_MARK}" if is_option else UNKNOWN]
        if isinstance(node, ast.IfExp | ast.BoolOp):
            return self._either(
                [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values, depth
            )
        if isinstance(node, ast.JoinedStr):
            parts = [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
            return self._joined(parts, "", depth)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.Add):
            return self._joined([node.left, node.right], "/" if isinstance(node.op, ast.Div) else "", depth)
        if isinstance(node, ast.Call):
            if _name(node.func) in (*_SAME_VALUE, "join"):
                operands = node.args or ([node.func.value] if isinstance(node.func, ast.Attribute) else [])
                return self._joined(operands, "/", depth)
            return [f"{UNKNOWN}{_name(node.func)}()"]
        return [_constant(node)]

    def _either(self, nodes: list[ast.expr], depth: int) -> list[str]:
        values = (value for node in nodes[:_MOST_VALUES] for value in self._values(node, depth + 1))
        return list(dict.fromkeys(value for value in values if value not in ("None", "")))[:_MOST_VALUES]

    def _joined(self, nodes: list[ast.expr], separator: str, depth: int) -> list[str]:
        if len(nodes) > _MOST_VALUES:
            return [UNKNOWN]
        parts = [self._values(node, depth + 1) for node in nodes]
        return [separator.join(choice) for choice in islice(product(*parts), _MOST_VALUES)]


@lru_cache(maxsize=2)
def read_source(text: str) -> Script | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for the script's invalid escapes
            return Script(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _constant(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and _name(node.func) == "Path" and len(node.args) == 1:
        node = node.args[0]
    return str(node.value).replace(OPTION_MARK, UNKNOWN) if isinstance(node, ast.Constant) else UNKNOWN


def _is_foreign_attribute(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and _name(node.value) != "self"
