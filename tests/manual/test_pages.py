"""The manual's examples run, its links lead somewhere, and it names what is there."""

import pkgutil
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

import octile

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "octile"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_BESIDE_THEIR_MODULES = "distributed", "flash-attn", "models", "sdpa", "transformers"
NEED_TRITON = "extending", "kernel-packs", "variants"


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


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


def test_extending_names_real_files_and_quotes_them():
    page = ROOT / "docs" / "extending.md"
    for name in re.findall(r"`([\w/]+\.py)`", prose(page)):
        assert ((ROOT if name.startswith("tests/") else SOURCE) / name).is_file(), name
    for heading, *lines in map(str.splitlines, blocks(page, "py")):
        source = (SOURCE / heading.removeprefix("# ")).read_text(encoding="utf-8")
        assert not [line for line in lines if line.strip() != "..." and line.strip() not in source]


def test_api_lists_every_public_name():
    text = prose(ROOT / "docs" / "api.md")
    assert not [name for name in octile.__all__ if f"`{name}`" not in text]
    front_ends = [each.name for each in pkgutil.iter_modules([str(SOURCE / "compat")]) if each.name[0] != "_"]
    for module in ("models", "distributed", "bench", "cli", *(f"compat.{name}" for name in front_ends)):
        (row,) = re.findall(rf"^\| \[`octile\.{module}`\].*", text, re.MULTILINE)
        if module == "compat.transformers":
            pytest.importorskip("transformers")
        assert not [name for name in import_module(f"octile.{module}").__all__ if f"`{name}`" not in row]
