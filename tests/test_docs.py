"""The manual's code runs as it stands, and what it points to exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("docs", "minidl_cupy")
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for name in FOLDERS for path in (ROOT / name).rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS_GPU = "# needs a GPU"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script(text, with_gpu):
    """A page's Python blocks, each on the lines that it has in the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block[1] == "python" and (with_gpu or not block[2].startswith(NEEDS_GPU)):
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def runs():
    for page in PAGES:
        if script(text_of(page), with_gpu=False):
            yield pytest.param(page, False, id=page)
        if re.search(rf'{NEEDS_GPU}|"auto"|"cuda"', script(text_of(page), with_gpu=True)):
            yield pytest.param(page, True, id=f"{page}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "with_gpu"), list(runs()))
def test_a_pages_code_runs_in_order_in_a_fresh_process(page, with_gpu, tmp_path):
    path = tmp_path / "page.py"
    path.write_text(script(text_of(page), with_gpu), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if not with_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run([sys.executable, path], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = (ROOT / page).parent / name if name else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(text_of(target)))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_named_files_exist(page):
    text = text_of(page)
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", FENCE.sub("", text)))
    assert [link for link in links if not resolves(page, link)] == []
    named = re.findall(r"(?<![\w/.])(?:benchmarks|examples|minidl|minidl_cupy|tests)/[\w/-]+(?:\.\w+)?", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_blocks_are_chosen_by_language_and_by_their_first_line():
    text = f"A\n```sh\nls\n```\n```python\n{NEEDS_GPU}\nx\n```\n\n```python\ny\n```\n"
    assert script(text, with_gpu=False) == "\n" * 10 + "y\n"
    assert script(text, with_gpu=True).split() == [*NEEDS_GPU.split(), "x", "y"]
