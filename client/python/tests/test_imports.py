"""The package's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import kvtier

PACKAGE = Path(kvtier.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(path, modules):
    """Also finds the imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in modules else node.module


def test_the_import_graph_has_no_cycle():
    modules = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set(imports_of(path, modules)) for name, path in modules.items()}
    assert {"kvtier._session", "kvtier._background"} <= graph["kvtier._connection"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which names the modules.
