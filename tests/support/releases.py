"""Skipping a test whose own subject or oracle is missing from an old release."""

from importlib import metadata

import pytest
from packaging.version import Version


def since(package, release):
    is_older = Version(metadata.version(package)) < Version(release)
    return pytest.mark.skipif(is_older, reason=f"needs {package} {release}")
