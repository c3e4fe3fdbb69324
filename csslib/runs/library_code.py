"""The digest of the csslib code that determines a method's results. Comments, docstrings and layout are ignored."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from csslib.methods import Method
from csslib.runs.identity import digest

PACKAGE_DIRECTORY = Path(__file__).parents[1]
ROOT_MODULES = ("csslib.step_training", "csslib.inference.evaluation", "csslib.data.sources")
IGNORED_PREFIXES = ("csslib.runs.", "csslib.runtime.", "csslib.errors")
MODULE_FILES = {
    ".".join(file.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): file
    for file in PACKAGE_DIRECTORY.rglob("*.py")
}
SOURCES_AT_IMPORT = {module: file.read_bytes() for module, file in MODULE_FILES.items()}


def compute_library_digest(method: type[Method]) -> str:
    """Return a digest of the training loop, `method`, its plugins and all that they import, but no other method."""
    queue = [*ROOT_MODULES, *(base.__module__ for cls in (method, *method.plugins) for base in cls.__mro__)]
    if not method.is_built_in():  # it may call any of these
        queue += [module for module in MODULE_FILES if module.startswith(("csslib.losses.", "csslib.methods."))]
    sources: dict[str, list[str]] = {}
    while queue:
        module = queue.pop()
        if module in MODULE_FILES and module not in sources and not module.startswith(IGNORED_PREFIXES):
            # A file edited since the import may or may not have been reloaded, so both versions count.
            versions = [_parse_source(SOURCES_AT_IMPORT[module]), _parse_source(MODULE_FILES[module].read_bytes())]
            sources[module] = [code for code, _ in versions]
            queue += [name for _, imports in versions for name in imports]
    return digest(sources)


@cache
def _parse_source(source: bytes) -> tuple[str, list[str]]:
    """Return the normalized code of `source`, and the names that it imports."""
    tree = ast.parse(source)
    imports = []
    for node in _walk_statements(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree), imports


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skip expressions, which are most of a tree."""
    yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from _walk_statements(child)
