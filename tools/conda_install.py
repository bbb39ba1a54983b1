"""usage: conda_install.py PREFIX SPEC...

Installs programs that Debian lacks from conda-forge, on a machine that has no conda.
"""

import asyncio
import sys
from pathlib import Path

import rattler  # type: ignore[import-not-found]  # build/venv has no need of it.


async def install(prefix: Path, specs: list[str]) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]).absolute(), sys.argv[2:]))
