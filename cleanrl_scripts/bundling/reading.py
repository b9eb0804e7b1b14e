"""Reads a short script or a runtime module, without running it."""

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from typing import NamedTuple


class Unfit(ValueError):
    """A script that cannot be bundled."""


class Import(NamedTuple):
    module: str  # with a leading dot if it is one of the runtime's
    name: str  # empty for `import module`
    alias: str

    @property
    def bound(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def meaning(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module if self.alias else self.bound


def imports_in(node: ast.stmt) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, "", alias.asname or "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield from (Import(module, alias.name, alias.asname or "") for alias in node.names)


@dataclass
class Source:
    text: str

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text)

    @cached_property
    def lines(self) -> list[str]:
        return StringIO(self.text).readlines()

    @cached_property
    def imports(self) -> list[Import]:
        return [item for node in self.tree.body for item in imports_in(node)]

    @cached_property
    def defined(self) -> set[str]:
        """The top-level names that it assigns, as opposed to imports."""
        symbols = symtable.symtable(self.text, "script", "exec").get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_assigned()} - {"__all__"}

    @cached_property
    def used(self) -> set[str]:
        """The global names that it reads."""
        tables, names = [symtable.symtable(self.text, "script", "exec")], set()
        for table in tables:
            tables += table.get_children()
            names |= {sym.get_name() for sym in table.get_symbols() if sym.is_referenced() and sym.is_global()}
        return names

    def find(self, name: str) -> ast.ClassDef | ast.FunctionDef | None:
        found = [node for node in self.tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        return next((node for node in reversed(found) if node.name == name), None)

    def without(self, nodes: list[ast.stmt]) -> str:
        dropped = {number for node in nodes for number in range(node.lineno, (node.end_lineno or 0) + 1)}
        return "".join(line for number, line in enumerate(self.lines, 1) if number not in dropped)
