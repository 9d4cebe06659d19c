"""The product's own source, for tests of rules that hold throughout it."""

import ast
from collections.abc import Iterator

from tests.support.service import ROOT


def modules(*folders: str) -> Iterator[tuple[str, ast.Module]]:
    for folder in folders or ("worker", "actions", "plugins"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield str(path.relative_to(ROOT)), ast.parse(path.read_bytes())


def strings(module: ast.Module) -> Iterator[str]:
    """Yield every string but docstrings and return types, with "{}" for each value in an f-string."""
    skipped = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Expr):
            skipped.add(node.value)
        elif isinstance(node, ast.FunctionDef):
            skipped.add(node.returns)
        elif isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value
