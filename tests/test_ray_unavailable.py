"""The error for ray= in an environment without Ray."""

import sys
from collections import namedtuple

import pytest

import interp

VersionInfo = namedtuple("VersionInfo", "major minor micro")


@pytest.mark.parametrize(
    ("minor", "expected"),
    [(14, "Install it with: pip install"), (15, r"no build for Python 3\.15\. Use Python 3\.14")],
)
def test_missing_ray_names_the_remedy_for_the_python_version(
    smolvlm, images, monkeypatch, minor, expected
):
    interp.compare(smolvlm, images[0], {}, store=False, max_new_tokens=1)  # Runs the lazy imports.
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "interp.runs.cluster", raising=False)
    monkeypatch.setattr(sys, "version_info", VersionInfo(3, minor, 0))
    with pytest.raises(ImportError, match=expected):
        interp.compare(smolvlm, images[0], {}, store=False, ray=True)
