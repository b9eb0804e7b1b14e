"""Writes a table as text, Markdown or CSV, so that no cell turns into markup or a formula."""

import csv
import io
import re
from dataclasses import dataclass

# Pandoc's rule, under which "$5 and $6" is no formula: no space just inside the signs, and no digit after the second.
FORMULA = re.compile(r"((?<![\\$])\$[^\s$](?:[^$]*[^\s$\\])?\$(?![\d$]))")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_NUMBER = re.compile(r"[-+]?[\d.]+( ± [\d.]+)?")


def plain(text: str) -> str:
    """One line without control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", plain(text)).translate(_ENTITIES)
    # GitHub finds mentions and bare addresses after it has undone escapes; only an invisible joiner stops it.
    return re.sub(r"(@|:(?=//)|\bwww(?=\.))", r"\1&#8288;", escaped)


def _escape_csv(text: str) -> str:
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""  # a sentence to go below it

    def text(self) -> str:
        header, *rows = _align([list(map(plain, row)) for row in (self.header, *self.rows)])
        lines = ["  ".join(row).rstrip() for row in (header, ["-" * len(cell) for cell in header], *rows)]
        return "\n".join([plain(self.title), *lines, *([plain(self.note)] if self.note else []), ""])

    def markdown(self) -> str:
        header, *rows = _align([list(map(escape_markdown, row)) for row in (self.header, *self.rows)])
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["-" * len(cell) for cell in header], *rows))

    def csv(self) -> str:
        stream = io.StringIO()
        rows = ([_escape_csv(plain(cell)) for cell in row] for row in (self.header, *self.rows))
        csv.writer(stream, lineterminator="\n").writerows(rows)
        return stream.getvalue()


def _align(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
