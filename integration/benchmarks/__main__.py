"""Measures the guard beside its peers, and prints Markdown. It wants a machine that does nothing else.

python -m integration.benchmarks --update docs/figures.md
python -m integration.benchmarks relay explain --repeats 3
"""

import argparse
import compileall
import re
import shutil
import sys
from pathlib import Path

import guarded_run
from integration.benchmarks.commands import commands
from integration.benchmarks.overhead import ROWS
from integration.benchmarks.recovery import recovery
from integration.benchmarks.tools import table, workplace


def overhead(options):
    rows = []
    for measure in ROWS:
        if {measure.__name__, "overhead"} & set(options.rows):
            with workplace() as work:
                for row in measure(work, options.repeats):
                    print(*row[:3], sep=" | ", file=sys.stderr)
                    rows.append(row)
    return table(["Measure", "The guard", "Peers", "Target", "Holds"], *rows)


def main():
    tables, rows = [overhead, commands, recovery], [row.__name__ for row in ROWS]
    names = [each.__name__ for each in tables]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", default=names, help=f"{', '.join(names)}; of overhead: {', '.join(rows)}"
    )
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the samples of each figure")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the faults")
    parser.add_argument("--ft-launcher", default="ft_launcher", metavar="PATH")
    parser.add_argument(
        "--update", type=Path, metavar="PAGE", help="replace its tables that were measured whole"
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - {*names, *rows}:
        parser.error(f"no such row: {', '.join(unknown)}")
    if "recovery" in options.rows and not shutil.which(options.ft_launcher):
        parser.error("no ft_launcher: pip install --no-deps nvidia-resiliency-ext defusedxml")
    compileall.compile_dir(guarded_run.__path__[0], quiet=1)  # as pip does
    for name, measure in zip(names, tables, strict=True):
        if name in options.rows or (measure is overhead and set(rows) & set(options.rows)):
            text = f"<!-- {name} -->\n\n{measure(options)}\n\n<!-- end -->"
            print(text, flush=True)
            if options.update and name in options.rows:
                before, after = re.split(f"(?s)<!-- {name} -->.*?<!-- end -->", options.update.read_text())
                options.update.write_text(before + text + after)


main()
