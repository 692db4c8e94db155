import ast
import graphlib
from pathlib import Path

import rlmenv.rubrics


def test_no_import_runs_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    imports = {}
    for path in Path(rlmenv.rubrics.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        imports[f"rlmenv.rubrics.{path.stem}".removesuffix(".__init__")] = {
            *(node.module for node in nodes if isinstance(node, ast.ImportFrom)),
            *(alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names),
        }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("rlmenv.rubrics.scoring") < order.index("rlmenv.rubrics.base")
