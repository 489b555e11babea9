"""This package builds the self-contained HTML page that `hetero dashboard` serves and `hetero report` writes."""

import json
from importlib import resources
from importlib.util import find_spec
from typing import Any

import click


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise click.ClickException(f"This needs {', '.join(missing)}. In a clone, run: pip install '.[dashboard]'")


def html(view: dict[str, Any] | None) -> str:
    """Return the page for ``view``. If that is ``None``, the page polls its server for a view."""
    from plotly.offline import get_plotlyjs

    files = resources.files(__name__)
    # Inside a script element, only "<" can begin markup.
    data = json.dumps(view).replace("<", "\\u003c")
    scripts = [get_plotlyjs(), f"const fixedView = {data};", files.joinpath("page.js").read_text("utf-8")]
    style = f"<style>{files.joinpath('page.css').read_text('utf-8')}</style>"
    template = files.joinpath("page.html").read_text("utf-8").replace("<!-- style -->", style)
    head, _, tail = template.partition("<!-- scripts -->")
    return head + "".join(f"<script>{each}</script>\n" for each in scripts) + tail
