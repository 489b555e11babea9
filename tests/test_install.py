"""The demo runs from outside the checkout, on an installed copy of the package."""

import re
import shutil
import zipfile

import pytest

from support.processes import ROOT, run, run_python

pytestmark = pytest.mark.external


def run_demo(folder, requirement, *arguments):
    site = folder / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement, cwd=folder)
    demo = (ROOT / "examples/digits.py").read_text()
    (folder / "digits.py").write_text(f"{demo}\nassert lightning_hetero.__file__.startswith({str(site)!r})\n")
    return run_python("digits.py", *arguments, cwd=folder, env={"PYTHONPATH": str(site)}, timeout=280)


def test_the_demo_from_a_wheel(tmp_path):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "lightning_hetero/py.typed" in zipfile.ZipFile(wheel).namelist()
    output = run_demo(tmp_path, wheel)
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 97
    assert "the split has settled" in output
    assert "slowed 3 times on purpose" in output


def test_the_demo_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=repository)
    assert "test accuracy" in run_demo(tmp_path, f"git+{repository.as_uri()}", "--epochs", "1")
