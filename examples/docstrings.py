"""The standard library's docstrings: real text of very uneven length that needs no download."""

import ast
import functools
import os
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

SKIPPED_FOLDERS = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@functools.cache
def read_docstrings(folder: str | None = None) -> tuple[str, ...]:
    """Return each distinct docstring under `folder` (default: the standard library), always in the same order.

    The files are parsed, not imported, so none of their code runs.
    """
    root = folder or sysconfig.get_path("stdlib")
    found = (docstring for path in _source_files(root) for docstring in _docstrings_under(_parse(path)))
    return tuple(dict.fromkeys(found))


def _source_files(root: str) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - SKIPPED_FOLDERS)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _parse(path: Path) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parser's remarks on old escape sequences
        return ast.parse(path.read_bytes(), filename=str(path))


def _docstrings_under(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DOCUMENTED_NODES) and (docstring := ast.get_docstring(node)):
        yield docstring
    for child in ast.iter_child_nodes(node):
        # Expressions hold no definitions, and they are most of the tree.
        if not isinstance(child, ast.expr):
            yield from _docstrings_under(child)
