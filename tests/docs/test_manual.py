"""Every example in the manual runs, quotes a file, or says what it needs. MkDocs checks the pages' links."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import slabloader.huggingface
import slabwatch
from tests.supervisor.programs import Programs
from tools import reference

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
EXCUSE = re.compile(r"# (Needs .*\.|From (\S+))\n")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def runnable(page, language):
    return [text for kind, text in blocks(page) if kind == language and not EXCUSE.match(text)]


@pytest.mark.parametrize(
    ("page", "language"),
    [(page, language) for page in PAGES for language in ("python", "sh") if runnable(page, language)],
    ids=lambda value: getattr(value, "name", value),
)
def test_examples_run(page, language, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("SLABWATCH_DIR", str(tmp_path / "jobs"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # that would listen on every interface
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (script := tmp_path / "example").write_text("\n".join(runnable(page, language)))
    programs = Programs(tmp_path)
    try:
        command = ["sh", "-e"] if language == "sh" else [sys.executable]
        ended = programs.start(*command, script, cwd=tmp_path).finish(timeout=100)
    finally:
        programs.end_all()
    assert ended.code == 0, ended.out + ended.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_examples_say_why_they_do_not_run(page):
    def unindented(text):
        return "\n".join(line.strip() for line in text.splitlines())

    for kind, text in blocks(page):
        excuse = EXCUSE.match(text)
        assert excuse or kind in ("python", "sh", "text"), text
        if excuse and excuse[2]:
            assert unindented(text[excuse.end() :]) in unindented((ROOT / excuse[2]).read_text())


def test_the_readme_leads_to_files_that_exist_and_to_every_page():
    links = {ROOT / link for link in re.findall(r"\]\(([^)#]*)", README.read_text())}
    assert all(link.exists() for link in links) and links >= set(PAGES[1:])


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_what_the_docstrings_say(name):
    stored = (reference.FOLDER / f"{name}.md").read_text()
    assert stored == reference.page(*reference.PAGES[name]), "Run `make reference`."


def test_the_known_names_are_those_of_the_registries():
    assert (reference.FOLDER / "known.md").read_text() == reference.known_page(), "Run `make reference`."


def test_the_reference_has_every_public_name():
    modules = slabloader, slabloader.huggingface, slabwatch
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert public <= {entry for page in reference.PAGES.values() for entry in page}
