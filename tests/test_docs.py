"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order and share their names. A block after `<!-- gpu -->` runs only
where there is a GPU, and one after `<!-- skip -->` never.
"""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (gpu|skip) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    wanted = {"", "gpu"} if torch.cuda.is_available() else {""}
    return [code for mark, code in BLOCK.findall(page.read_text()) if mark in wanted]


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]
