"""What the manual links to, names and tells its reader to type must exist."""

import ast
import re
import shlex
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

from megatron_ernie.cli import options, prepare
from megatron_ernie.cli.main import app
from megatron_ernie.config import read_config

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = ("benchmarks", "csrc", "docs", "examples", "kernels", "megatron_ernie", "requirements", "tests")
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
ERNIE = re.compile(r"(?:^ *ernie|-m megatron_ernie) (.*)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text(encoding="utf-8")) if kind == language]


def links(text):
    return [(label, target) for label, target in re.findall(r"\[([^]]*)\]\(([^)]+)\)", text) if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def definitions(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
            yield from (f"{node.name}.{inner}" for inner in definitions(node.body))


@cache
def source_files():
    return "".join(f"/{path.relative_to(ROOT)}\n" for folder in FOLDERS for path in (ROOT / folder).rglob("*"))


@cache
def command_line():
    return get_command(app)


def find_command(words):
    command = command_line()
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for _, target in links(prose(page)):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_the_readme_leads_to_every_page():
    indexes = ROOT / "README.md", ROOT / "docs/kernels/index.md"
    linked = {index.parent / target for index in indexes for _, target in links(prose(index))}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@each_page
def test_the_source_files_that_are_named_exist(page):
    text = page.read_text(encoding="utf-8")
    for path in re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.-]*[\w/](?![\w*])", text):
        assert (ROOT / path).exists() or (page.parent / path).exists(), path
    for ending in re.findall(r"`([\w/-]+\.(?:py|cpp|h))`", text):
        assert f"/{ending}\n" in source_files() or (ROOT / ending).exists(), ending


def test_every_method_names_code_and_a_test_that_exist():
    page = ROOT / "docs/methods.md"
    rows = [line.split("|") for line in prose(page).splitlines() if line.startswith("| **")]
    assert rows
    for *_, code, tests, _ in rows:
        assert links(code) and links(tests)
        named = [(label.strip("`"), target) for label, target in links(code) if target.endswith(".py")]
        for name, target in named + [(f"test_{label.replace(' ', '_')}", target) for label, target in links(tests)]:
            assert name in definitions(ast.parse((page.parent / target).read_bytes()).body), target


class ConfigWasReadError(Exception):
    """Ends a command before it does any work."""


@each_page
def test_commands_parse_and_their_configs_are_valid(page, monkeypatch):
    def read_and_stop(kind, path, overrides):
        read_config(kind, ROOT / "examples" / path.name, overrides)  # It may be a copy from `ernie example`.
        raise ConfigWasReadError

    for module in options, prepare:
        monkeypatch.setattr(module, "read_config", read_and_stop)
    for line in ERNIE.findall("".join(blocks(page, "sh")).replace("\\\n", "")):
        command, words = find_command(shlex.split(re.split(r" [>&]", line)[0], comments=True))
        context = command.make_context("ernie", words)
        if "config" in context.params:
            with pytest.raises(ConfigWasReadError):
                command.invoke(context)


@each_page
def test_commands_within_sentences_have_the_options_that_they_name(page):
    for line in re.findall(r"`ernie ([^`]*)`", prose(page)):
        command, words = find_command(line.split())
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        assert {word for word in words if word.startswith("--")} <= known, line
