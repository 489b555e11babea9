"""The manual must keep up with the code."""

import ast
import inspect
import re

import click
import pytest

import lightning_hetero
from hetero_cli.__main__ import main
from lightning_hetero import fabric, plain
from support.processes import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(*names):
    return "".join((ROOT / f"docs/{name}.md").read_text() for name in names)


def test_every_message_of_the_troubleshooting_page_is_in_the_source():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    source = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", text_of("troubleshooting"), re.MULTILINE)
    assert len(cells) > 30
    assert [key for cell in cells for key in re.findall(r"`(.*?)`", cell) if key not in source] == []


def entries(text):
    """Return the names that a page describes, and an (owner, argument) pair for each argument that it describes.

    A name's entry is a heading of that name alone, with a paragraph below it. An argument's entry is a table row that
    starts with it and ends with a description, below a heading that names its owner.
    """
    found = set()
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for heading, body in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL):
        owners = re.findall(r"`(.*?)`", heading)
        if re.fullmatch(r"`[^`]+`", heading) and re.match(r"\s*\w+ \S+ \S+", body):
            found.update(owners)
        for argument, description in re.findall(r"^\| `([^`]+)` \|(?:.*\|)?([^|\n]*)\|$", body, re.MULTILINE):
            if len(description.split()) >= 3:
                found.update((owner, argument) for owner in owners)
    return found


def api_of(module):
    """Yield the entries that a module needs. Lightning's docs cover the methods of subclasses of its classes."""
    objects = {name: getattr(module, name) for name in module.__all__}
    for name, value in list(objects.items()):
        if inspect.isclass(value) and value.__bases__ == (object,):
            members = inspect.getmembers(value, lambda each: inspect.isfunction(each) or isinstance(each, property))
            objects |= {f"{name}.{key}": member for key, member in members if not key.startswith("_")}
    for name, value in objects.items():
        yield name
        if callable(value):
            yield from ((name, argument) for argument in inspect.signature(value).parameters if argument != "self")


def commands_of(group, prefix):
    """Yield the entries that the subcommands of a click group need."""
    for word, command in group.commands.items():
        yield (name := f"{prefix} {word}")
        yield from ((name, each.opts[0]) for each in command.params if isinstance(each, click.Option))
        if isinstance(command, click.Group):
            yield from commands_of(command, name)


REQUIRED = {
    "reference": {
        *api_of(lightning_hetero),
        *(("HeteroStrategy", name) for name in ("plan", "batch_is_borrowed", "batch_offset")),
    },
    "fabric": set(api_of(fabric)),
    "plain": set(api_of(plain)),
    "commands": set(commands_of(main, "hetero")),
}


@pytest.mark.parametrize("page", ["reference", "fabric", "plain"])
def test_every_public_name_and_argument_is_described(page):
    assert REQUIRED[page] - entries(text_of(page)) == set()


def test_every_command_and_option_is_described():
    assert REQUIRED["commands"] - entries(text_of("commands")) == set()


@pytest.mark.parametrize("page", REQUIRED)
def test_a_mention_does_not_count_as_an_entry(page):
    text, noticed = text_of(page), set()
    for line in re.finditer(r"^(?:#+|\|) (`[^`]+`).*", text, re.MULTILINE):
        noticed |= REQUIRED[page] - entries(f"{text[: line.start()]}See also {line[1]}.{text[line.end() :]}")
    assert noticed == REQUIRED[page]


def test_an_entry_needs_a_description():
    assert entries("## `name`\n\n| `empty` | 1 | |\n| `full` | 1 | It is described. |\n") == {("name", "full")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.external
def test_the_plain_pytorch_example_runs(tmp_path):
    (tmp_path / "sums.py").write_text(re.search(r"```python\n(.*?)```", text_of("plain"), re.DOTALL)[1])
    assert float(run_python("sums.py", cwd=tmp_path).split()[-1]) < 0.01
    assert (tmp_path / "sums.pt").exists()


@pytest.mark.external
def test_the_fabric_example_runs(tmp_path):
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", text_of("fabric"), re.DOTALL)[1])
    assert float(run_python("train.py", cwd=tmp_path).split()[-1]) < 0.01
    assert (tmp_path / "model.ckpt").exists()


@pytest.mark.external
def test_the_ddp_guide_example_runs(tmp_path):
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", text_of("from-ddp"), re.DOTALL)[1])
    assert "starting with a global batch of 64, over gloo" in run_python("train.py", cwd=tmp_path)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_file_that_a_newcomer_is_sent_to_exists(page):
    paths = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / page).read_text())
    assert len(paths) > 3
    assert [
        each for each in paths if not any((top / each).exists() for top in (ROOT, ROOT / "src/lightning_hetero"))
    ] == []
