"""Scores `explain` on a folder of labelled logs: python integration/score.py FOLDER

The folder holds ID.log files and cases.jsonl, with a row for each: id, cause, also_ok, rank and last_step.
"""

import argparse
import json
import sys
from pathlib import Path

from guarded_run.judging.account import Account
from guarded_run.reading.rules import Rulebook


def diagnose(log, rulebook):
    account = Account(rulebook, is_live=False)
    account.feed(log.name, log.read_bytes(), 0.0)
    account.close(0.0)
    return account.diagnose()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "cases.jsonl").is_file():
        parser.error(f"{folder} has no cases.jsonl")
    rulebook = Rulebook.load()
    results = {"cause of a failure": [], "none for a healthy log": [], "rank": [], "last step": []}
    for row in filter(str.strip, (folder / "cases.jsonl").read_text(encoding="utf-8-sig").splitlines()):
        case = json.loads(row)
        found = diagnose(folder / f"{case['id']}.log", rulebook)
        if case["cause"] == "none":
            checks = [("none for a healthy log", found.cause, ["none"])]
        else:
            checks = [("cause of a failure", found.cause, [case["cause"], *case.get("also_ok", [])])]
        for measure, got, key in (("rank", found.rank, "rank"), ("last step", found.last_step, "last_step")):
            if case.get(key) is not None:
                checks.append((measure, got, [case[key]]))
        for measure, got, fair in checks:
            results[measure].append(got in fair)
            if got not in fair:
                print(f"miss: {case['id']}: {measure}: {got}, not {fair[0]}")
    for measure, outcomes in results.items():
        print(f"{measure}: {sum(outcomes)} of {len(outcomes)}")
    causes = results["cause of a failure"]
    return 0 if sum(causes) >= 0.9 * len(causes) and all(results["none for a healthy log"]) else 1


if __name__ == "__main__":
    sys.exit(main())
