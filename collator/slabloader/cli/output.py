"""Paragraphs and tables. Everything is passed as Text, because rich would read a str as markup."""

import sys
from collections.abc import Container, Iterable, Sequence
from importlib import metadata

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slabwatch.errors import printable as printable

Block = str | list[list[str]] | dict[str, list[str]]  # a line, a table with its header, or a titled list


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with a code of its own


def show(block: Block) -> None:
    if isinstance(block, str):
        say(block)
    elif isinstance(block, list):
        say()
        show_table(block[0], block[1:])
    else:
        for title, lines in block.items():
            say()
            say(title, "bold")
            for line in lines:
                say(f"- {line}")


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style=style))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Container[int] = (0,)) -> None:
    """Columns hold figures, aligned to the right, but for those numbered in `left`."""
    table = Table(box=None, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="left" if number in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1}f}"


def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _console() -> Console:
    terminal = sys.stdout is not None and sys.stdout.isatty()
    return _Console(width=None if terminal else 10_000)  # a pipe gets whole lines
