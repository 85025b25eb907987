"""Paragraphs and tables for the terminal."""

from collections.abc import Container, Iterable, Sequence

from rich.table import Table
from rich.text import Text

from slabwatch.command import console
from slabwatch.errors import printable


def say(text: str = "", style: str = "") -> None:
    """An indented line is a command to paste, so the terminal alone may break it."""
    console().print(Text(printable(text), style=style), soft_wrap=text.startswith("  "))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Container[int] = (0,)) -> None:
    """Columns hold figures, aligned to the right, but for those numbered in `left`."""
    table = Table(box=None, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="left" if number in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console().print(table)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1}f}"
