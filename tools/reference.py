"""Writes docs/reference from the docstrings and the commands' parsers: python -m tools.reference

The pages are kept in the repository, so that the whole manual can be read as plain Markdown.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

from slabloader.known.calls import CALLS
from slabloader.known.registry import COLLATORS, DATASETS, STEPS, TABLES

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_WIDTH = 100
_RULES = {"slabloader": "scripts.md", "slabwatch": "jobs.md"}

# Each entry is a public name or a command.
PAGES = {
    "loader": (
        "The loader",
        *("slabloader.DataLoader", "slabloader.rng", "slabloader.WorkerError"),
    ),
    "collator": ("The collator", "slabloader.Collator", "slabloader.Pad", "slabloader.CollateError"),
    "datasets": (
        "Datasets",
        *(f"slabloader.{name}" for name in ("ArrayDataset", "Images", "Convert", "SharedCache")),
        "slabloader.SharedList",
    ),
    "frameworks": (
        "Frameworks",
        *("slabloader.huggingface.prepare", "slabloader.huggingface.TrainerMixin"),
    ),
    "slabloader": (
        "The slabloader command",
        *(f"slabloader {name}" for name in ("run", "compare", "demo", "doctor")),
        *("slabloader.install", "slabloader.uninstall", "slabloader.report"),
    ),
    "slabwatch": (
        "The slabwatch command",
        *(f"slabwatch {name}" for name in ("run", "status", "check", "stacks", "stop")),
        *(f"slabwatch.{name}" for name in ("heartbeat", "progress", "no_heartbeat", "restart_count")),
        *("slabwatch.should_stop", "slabwatch.exit_for_restart"),
    ),
}


def _text(thing):
    """Markdown has no `Args:` section, so that becomes a list."""

    def as_list(match):
        items = re.sub(r"^    (\w+):", r"- `\1`:", match[1], flags=re.MULTILINE)
        return re.sub(r"^ {8}", "  ", items, flags=re.MULTILINE)

    return re.sub(r"^Args:\n((?:    .*\n?)+)", as_list, inspect.cleandoc(thing.__doc__), flags=re.MULTILINE)


def _call(name, thing):
    """The signature with the defaults and without the types."""
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function) or (inspect.isclass(thing) and "__init__" not in vars(thing)):
        return []
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
    return ["```text\n" + textwrap.fill(f"{name}{bare}", _WIDTH, subsequent_indent="    ") + "\n```"]


def _public(path):
    thing, name = pkgutil.resolve_name(path), path.rpartition(".")[2]
    parts = [f"## {name}", *_call(path, thing), _text(thing)]
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        is_member = inspect.isfunction(member) or isinstance(member, property)
        if is_member and not key.startswith("_") and member.__doc__:
            parts += [f"### {name}.{key}", *_call(key, member), _text(member)]
    return parts


def _command(words):
    module = importlib.import_module(words.replace(" ", ".cli."))
    parser = argparse.ArgumentParser(
        words, add_help=False, formatter_class=lambda prog: argparse.HelpFormatter(prog, width=_WIDTH)
    )
    module.describe(parser)
    program, name = words.split()
    summary = importlib.import_module(f"{program}.cli").COMMANDS[name]
    link = f"{summary[0].upper()}{summary[1:]}. See [its rules]({_RULES[program]}#{program}-{name})."
    return [f"## {words}", link, f"```text\n{parser.format_help()}```"]


def page(title, *entries):
    parts = [f"# {title}", "<!-- Written from the docstrings by `make reference`. -->"]
    for entry in entries:
        parts += _command(entry) if " " in entry else _public(entry)
    return "\n\n".join(parts) + "\n"


def known_page():
    """From the registries. A name that v1 and v2 share stands once."""
    kinds = {"Datasets": [DATASETS, TABLES], "Steps that are fused": [STEPS], "Collators": [COLLATORS]}
    found = {kind: [each for registry in kinds[kind] for each in registry.names()] for kind in kinds}
    found["Single calls"] = [(call.library, call.path) for call in CALLS if call.path != "Image.im"]
    parts = ["# Known names", "<!-- Written from the registries by `make reference`. -->"]
    parts.append("[Fast samples](../fast-samples.md) says when each of these is fast.")
    for kind, entries in found.items():
        rows = ["| Library | Versions | Names |", "|---|---|---|"]
        for library in dict.fromkeys(library for library, _ in entries):
            names = sorted({f"`{name}`" for owner, name in entries if owner == library})
            rows.append(f"| `{library.name}` | {library.versions} | {', '.join(names)} |")
        parts += [f"## {kind}", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, content in PAGES.items():
        (FOLDER / f"{name}.md").write_text(page(*content))
    (FOLDER / "known.md").write_text(known_page())
