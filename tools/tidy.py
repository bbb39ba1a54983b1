#!/usr/bin/env python3
"""usage: tidy.py FILE...

Runs clang-tidy on the given .cc files, and on the files that include the given headers. Paths start
at the repository's root. tools/lint prepares build/lint/ and calls this.

clang-tidy spends most of its time in system headers. So the files that share a batch of the unity
build are joined and checked as one file. They are joined as text and not with #include, because
some warnings, such as an unused constant, are given only for the main file.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BUILD = Path("build/lint").resolve()
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
# GCC's own warning flags mean nothing to Clang.
EXTRA_FLAGS = ["-Wno-unknown-warning-option", "-Wthread-safety", "-Wuninitialized"]


@dataclass
class Batch:
    sources: list[Path]
    flags: list[str]


def read_batches() -> list[Batch]:
    batches = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        names = INCLUDE.findall(file.read_text()) if file.parent.name == "Unity" else [file]
        command = shlex.split(entry["command"])
        batches.append(Batch([Path(n).resolve() for n in names], command[1 : command.index("-o")]))
    return batches


def sources_to_check(files: list[Path]) -> set[Path]:
    """A header is checked through the .cc files that are the fewest #includes away from it."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.h", "*.cc"]
    tree = [Path(name) for name in subprocess.check_output(listing, text=True).splitlines()]
    includes = {file: INCLUDE.findall(file.read_text()) for file in tree if file.exists()}
    sources: set[Path] = set()
    for file in files:
        reached = {file}
        while not any(each.suffix == ".cc" for each in reached):
            # A public header is included by its path under include/.
            names = {str(each).split("/include/")[-1] for each in reached}
            includers = {each for each, included in includes.items() if names & set(included)}
            if includers <= reached:
                break
            reached |= includers
        sources |= {each.resolve() for each in reached if each.suffix == ".cc"}
    return sources


def check(number: int, batch: Batch) -> bool:
    """Prints the batch's warnings, each with its original file and line. True if it has none."""
    joined = BUILD / f"batch_{number}.cc"
    lines = [
        (f"{source}:{line_number}", line)
        for source in batch.sources
        for line_number, line in enumerate(source.read_text().splitlines(), start=1)
    ]
    joined.write_text("".join(f"{line}\n" for _, line in lines))
    flags = [*batch.flags, *EXTRA_FLAGS, "-fno-caret-diagnostics"]
    ran = subprocess.run(
        ["clang-tidy", "--quiet", joined, "--", *flags], stdout=subprocess.PIPE, text=True
    )
    place = re.compile(rf"{re.escape(str(joined))}:(\d+)")
    print(place.sub(lambda found: lines[int(found[1]) - 1][0], ran.stdout), end="", flush=True)
    return ran.returncode == 0


def main() -> int:
    wanted = sources_to_check([Path(os.path.relpath(name)) for name in sys.argv[1:]])
    batches = [
        Batch(sources, batch.flags)
        for batch in read_batches()
        if (sources := [source for source in batch.sources if source in wanted])
    ]
    checked = {source for batch in batches for source in batch.sources}
    for source in sorted(wanted - checked):
        print(f"clang-tidy skips {source}, which this build does not compile.")
    print(f"clang-tidy checks {len(checked)} files in {len(batches)} batches.", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, range(len(batches)), batches))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
