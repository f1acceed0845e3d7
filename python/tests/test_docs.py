"""The snippets on the Python pages run."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["pytorch.md", "numpy.md", "distributed.md"])
def test_snippets_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
