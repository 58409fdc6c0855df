"""The README and the pages under docs/ agree with each other and with the code."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def headings(page):
    tokens = parse(page)
    return [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]


def anchors(page):
    """Return the anchor that GitHub gives each heading."""
    texts = ("".join(part.content for part in heading.children) for heading in headings(page))
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def relative_links(page):
    """Yield the file and the anchor that each relative link or image points to."""
    for token in parse(page):
        for part in token.children or ():
            if address := part.attrGet("href") or part.attrGet("src"):
                url = urlsplit(address)
                if not url.scheme:
                    yield (page.parent / unquote(url.path or page.name)).resolve(), url.fragment


def test_every_relative_link_and_anchor_resolves():
    links = [(page, *link) for page in (README, *PAGES) for link in relative_links(page)]
    assert any(anchor for _, _, anchor in links)
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_readme_links_to_every_page():
    linked = {target for target, _ in relative_links(README)}
    assert [page for page in PAGES if page.resolve() not in linked] == []


def test_command_reference_matches_the_help():
    script, page = "scripts/command-reference", "docs/reference/commands.md"
    generated = subprocess.check_output([sys.executable, script], cwd=ROOT, text=True)
    assert "## `veizik run`" in generated
    assert (ROOT / page).read_text() == generated, f"Run: .venv/bin/python {script} > {page}"


def test_verified_devices_match_the_records_and_label_software():
    script, page = "scripts/verified-devices", "docs/reference/tested.md"
    generated = subprocess.check_output([sys.executable, script], cwd=ROOT, text=True)
    assert re.search(r"\| llvmpipe[^|]*\| \*\*Software, not a GPU", generated)
    assert (ROOT / page).read_text().endswith(generated), f"End {page} with the output of {script}"


def test_troubleshooting_quotes_messages_that_the_code_has():
    strings = "\n".join(
        node.value
        for package in ("veizik", "base", "manifests", "installer", "licensing")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs/user/troubleshooting.md").read_text()
    headings_and_first_cells = re.findall(r"(?m)^(?:### |\| )([^|\n]*)", page)
    messages = re.findall(r"`(.*?)`", "\n".join(headings_and_first_cells))
    assert "No engine is installed" in messages
    pieces = [piece.strip() for message in messages for piece in message.split("…")]
    assert [piece for piece in pieces if piece not in strings] == []


def test_the_list_of_trust_decisions_names_real_files_and_all_of_the_guard():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    section = page.partition("## Where trust is decided")[2].partition("\n## ")[0]
    listed = {
        ROOT / folder / f"{name}.py"
        for folder, names in re.findall(r"`([\w/]+)/\{?([\w,]+)\}?\.py`", section)
        for name in names.split(",")
    }
    lines = sum(path.read_text().count("\n") for path in listed)
    stated = int(re.search(r"about ([\d,]+) lines", section)[1].replace(",", ""))
    assert abs(lines - stated) < 150, lines
    unlisted = {path.name for path in (ROOT / "veizik/guard").glob("*.py") if path not in listed}
    assert unlisted == {"__init__.py", "refusals.py"}
