"""The manual's examples run, its links lead somewhere, and it names what is there."""

import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import octile

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "octile"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_BESIDE_THEIR_MODULES = "distributed", "flash-attn", "models", "sdpa", "sentence-transformers", "transformers"
NEED_TRITON = "extending", "kernel-packs", "variants"


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_of([page for page in PAGES if blocks(page, "python") and page.stem not in RUN_BESIDE_THEIR_MODULES])
def test_examples_run(page, monkeypatch, tmp_path):
    if page.stem in NEED_TRITON:
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # Triton reads a hook's source from its file
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    assert "octile" in runpy.run_path(str(script), run_name="page")


@each_of(PAGES)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]+)", prose(ROOT / "README.md"))
    assert not set(PAGES[1:]) - {ROOT / name for name in linked}


def test_extending_names_real_files_and_quotes_them():
    page = ROOT / "docs" / "extending.md"
    for name in re.findall(r"`([\w/]+\.py)`", prose(page)):
        assert ((ROOT if name.startswith(("tests/", "tools/")) else SOURCE) / name).is_file(), name
    for heading, *lines in map(str.splitlines, blocks(page, "py")):
        source = (SOURCE / heading.removeprefix("# ")).read_text(encoding="utf-8")
        assert not [line for line in lines if line.strip() != "..." and line.strip() not in source]


def edited_by_extending():
    """The text of each source file after the page's diffs. The context of a hunk must occur once in its file."""
    texts = {}
    for block in blocks(ROOT / "docs" / "extending.md", "diff"):
        name, _, hunks = block.removeprefix("# ").partition("\n")
        text = (SOURCE / name).read_text(encoding="utf-8")
        for hunk in hunks.split("...\n"):
            old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] in marks) for marks in (" ", " +"))
            assert text.count(old) == 1, f"{name}: {old}"
            text = text.replace(old, new)
        texts[name] = text
    return texts


def test_a_new_score_option_touches_four_files():
    assert len(edited_by_extending()) == 4


@pytest.mark.thorough
def test_the_new_score_option_runs(tmp_path):
    pytest.importorskip("triton")
    copy = shutil.copytree(SOURCE, tmp_path / "octile", ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in edited_by_extending().items():
        (copy / name).write_text(text, encoding="utf-8")
    script = """
import torch, octile
k, v = torch.randn(2, 1, 90, 2, 32)
for rows in (1, 70):  # decode and prefill
    q, bias = torch.randn(1, rows, 4, 32), 3 * torch.eye(90)[-rows:]
    expected = octile.attention(q, k, v, bias=bias, backend="reference")
    for backend in ("reference", "portable"):
        torch.testing.assert_close(octile.attention(q, k, v, diagonal_bonus=3.0, backend=backend), expected)
"""
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


def test_api_lists_every_public_name():
    text = prose(ROOT / "docs" / "api.md")
    assert not [name for name in octile.__all__ if f"`{name}`" not in text]
    front_ends = [each.name for each in pkgutil.iter_modules([str(SOURCE / "compat")]) if each.name[0] != "_"]
    for module in ("models", "distributed", "bench", "cli", *(f"compat.{name}" for name in front_ends)):
        (row,) = re.findall(rf"^\| \[`octile\.{module}`\].*", text, re.MULTILINE)
        if module == "compat.vllm":  # it has no public names, and needs an environment of its own
            continue
        if module == "compat.transformers":
            pytest.importorskip("transformers")
        assert not [name for name in import_module(f"octile.{module}").__all__ if f"`{name}`" not in row]
