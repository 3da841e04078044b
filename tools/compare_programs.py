"""Compares the kernels and launches of two commits over many varied calls. It needs no GPU or compiler.

python tools/compare_programs.py main            # that commit and the working tree
python tools/compare_programs.py HEAD~3 HEAD     # two commits

It compares each call's config, generated source, parameter blocks, tensor maps, grids and workspace, and
exits with 1 if any differ. The headers are not compared: `git diff` shows those.
"""

import argparse
import difflib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHOWN_CALLS, SHOWN_LINES = 5, 30


def start_listing(commit, folder, count):
    """A process that lists what `commit` does for each call. None stands for the working tree."""
    tree = ROOT
    if commit:
        tree = folder
        archive = subprocess.run(
            ["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(tree, filter="data")
    # No tuning record or edited header of the user's takes part.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("FALCHION_")}
    environment |= {"PYTHONPATH": str(tree / "src"), "FALCHION_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, ROOT / "tools" / "varied_calls.py", str(count), folder / "listing.json"]
    return subprocess.Popen(command, env=environment)


def differences(old, new):
    """For each call that differs, the lines that do."""
    return {
        call: list(difflib.unified_diff(lines, new[call], lineterm="", n=1))[2:]
        for call, lines in old.items()
        if lines != new[call]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit; by default the working tree")
    parser.add_argument("--calls", type=int, default=800, help="how many to compare (%(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        sides = {Path(first): options.old, Path(second): options.new}
        processes = [start_listing(commit, folder, options.calls) for folder, commit in sides.items()]
        if any([process.wait() for process in processes]):  # noqa: C419 (both are waited for)
            sys.exit("A listing failed.")
        old, new = (json.loads((folder / "listing.json").read_text()) for folder in sides)
    found = differences(old, new)
    for position, (call, lines) in enumerate(found.items()):
        shown = lines[:SHOWN_LINES] if position < SHOWN_CALLS else []
        print(call, *(f"    {line[:200]}" for line in shown), sep="\n")
    launches = sum(line.startswith("launch ") for lines in new.values() for line in lines)
    print(f"{len(found)} of {len(old)} calls differ. They make {launches} launches.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
