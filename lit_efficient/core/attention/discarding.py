"""Tells from a caller's source code that it throws away the second of two results."""

import ast
import inspect
import linecache
from functools import lru_cache
from itertools import islice
from types import CodeType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Frames of `nn.Module.__call__` that only pass the result on. With forward hooks, which may read it, there is another.
_PASSING = ("Module._call_impl", "Module._wrapped_call_impl")


def caller_discards_second_result() -> bool:
    """For a layer's ``forward``: whether it was called as ``layer(...)[0]``, or as ``a, b = ...`` with no use of b."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame is not None and frame.f_code.co_qualname in _PASSING:
        frame = frame.f_back
    return frame is not None and _discards(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=256)
def _discards(code: CodeType, filename: str, offset: int) -> bool:
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return False
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    calls = [node for node in parents if isinstance(node, ast.Call)]
    call = next((node for node in calls if (node.end_lineno, node.end_col_offset) == (line, column)), None)
    match parents.get(call) if call else None:
        case ast.Subscript(slice=ast.Constant(value=0)):
            return True
        case ast.Assign(targets=[ast.Tuple(elts=[ast.Name() | ast.Attribute(), ast.Name(id=name)])]) as scope:
            while not isinstance(scope, (*_FUNCTIONS, ast.Module)):
                scope = parents[scope]  # type: ignore[assignment]
            is_local = isinstance(scope, _FUNCTIONS) and name in code.co_varnames
            return is_local and not any(_may_read(node, name) for node in ast.walk(scope))
    return False


def _may_read(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Name(id=read, ctx=ast.Load()) | ast.AugAssign(target=ast.Name(id=read)):
            return read in (name, "locals", "vars", "eval", "exec")
    return False
