"""The manual must keep up with the code."""

import ast
import inspect
import re

import pytest

import lightning_hetero
from hetero_cli.__main__ import main
from lightning_hetero import plain
from support.processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(*names):
    return "".join((ROOT / f"docs/{name}.md").read_text() for name in names)


def test_every_message_of_the_troubleshooting_page_is_in_the_source():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    source = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", text_of("troubleshooting"), re.MULTILINE)
    assert len(cells) > 30
    assert [key for cell in cells for key in re.findall(r"`(.*?)`", cell) if key not in source] == []


@pytest.mark.parametrize(("module", "page"), [(lightning_hetero, "reference"), (plain, "plain")])
def test_every_public_name_and_argument_is_described(module, page):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text_of(page)))))
    for name in module.__all__:
        assert {name, *inspect.signature(getattr(module, name)).parameters} <= words


def test_every_option_of_the_command_is_described():
    commands = [*main.commands.values(), *main.commands["cluster"].commands.values()]
    options = {each.opts[0] for command in commands for each in command.params if each.opts[0].startswith("--")}
    assert options - set(re.findall(r"--[\w-]+", text_of("commands", "dashboard"))) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_plain_pytorch_example_runs(tmp_path):
    (tmp_path / "sums.py").write_text(re.search(r"```python\n(.*?)```", text_of("plain"), re.DOTALL)[1])
    assert float(run_python("sums.py", cwd=tmp_path).split()[-1]) < 0.01
    assert (tmp_path / "sums.pt").exists()
