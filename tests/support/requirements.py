"""Programs that some tests need. Without one a test is skipped, or fails if REQUIRE_PROGRAMS is set, as in CI."""

import os
import shutil

import pytest


def need(is_present, what):
    if not is_present:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {what}")


def need_program(*names):
    """Return the path of the first of these that is installed."""
    need(path := next(filter(None, map(shutil.which, names)), None), names[0])
    return path
