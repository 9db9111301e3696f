"""Fails if the frontend uses a private name of torch that apex_adapt/_torch.py does not list."""

from __future__ import annotations

import ast
import sys
from pathlib import Path
from typing import Iterator

from apex_adapt import _torch

PACKAGE = Path(_torch.__file__).parent
# `apex-adapt run` exists to rewrite torch, and stands in for other libraries' private names too.
EXEMPT = (PACKAGE / "_torch.py", PACKAGE / "compat/_redirect")


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith(("__", "_foreach_"))


def defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:  # as in `vars(x).update(_name=...)`
            yield node.arg


def offences(tree: ast.AST, allowed: set[str]) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_of_torch = ast.unparse(node).startswith("torch.")
            if node.attr not in (listed() if is_of_torch else allowed):
                yield node.lineno, ast.unparse(node)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                module = getattr(node, "module", None)
                path = (f"{module}.{alias.name}" if module else alias.name).split(".")
                if path[0] == "torch" and any(map(is_private, path)):
                    yield node.lineno, ".".join(path)


def listed() -> set[str]:
    return {name for names in _torch.ATTRIBUTES.values() for name in names}


def main() -> int:
    trees = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    ours.update(path.stem for path in trees)
    allowed = ours | listed() | {"_replace", "_asdict", "_fields", "_make", "_getframe"}
    found = [
        f"{path}:{line}: {name} is private to torch. Add it to _torch.py."
        for path, tree in trees.items()
        if not any(exempt in (path, *path.parents) for exempt in EXEMPT)
        for line, name in offences(tree, allowed)
    ]
    print(*found, sep="\n", end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
