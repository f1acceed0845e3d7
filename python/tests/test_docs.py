"""The Python snippets and the `normkit` commands in the README and the manual run."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def snippets(text, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_python_snippets_run(page, tmp_path, monkeypatch):
    # `convert` reads the source of a model's methods, so the snippets need a file.
    script = tmp_path / "snippets.py"
    script.write_text(snippets(PAGES[page], "python"))
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_text(), script, "exec"), {"__name__": "snippets"})


@pytest.mark.skipif(not shutil.which("normkit"), reason="the normkit command is not on the PATH")
@pytest.mark.parametrize(
    "command", re.findall(r"^normkit .*", snippets("".join(PAGES.values()), "sh"), re.MULTILINE)
)
def test_commands_run(command):
    words = shlex.split(command, comments=True)
    if "--device" in words:
        pytest.skip("it needs a GPU")
    subprocess.run([*words, *(["--seconds=0"] if "bench" in words else [])], check=True)
