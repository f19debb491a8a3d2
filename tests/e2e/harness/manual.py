"""Reads the repository's Markdown: its links, its anchors, and the code blocks of the guides."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[3]
PARSER = MarkdownIt("commonmark").enable("table")
RUN_BY = re.compile(r"<!-- run by (\S+) -->")
UNTESTED = re.compile(r"# Untested: \S")
PRINTS = re.compile(r"# prints: (.+)")


def parse(page):
    return PARSER.parse(page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    tokens = parse(page)
    seen = collections.Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    """The targets of a page's links and images that lie in the repository."""
    for token in parse(page):
        for child in token.children or ():
            target = child.attrs.get("href") or child.attrs.get("src")
            if target and not urlsplit(target).scheme:
                yield unquote(target)


def resolves(page, target):
    path, _, anchor = target.partition("#")
    linked = page.parent / path if path else page
    if not linked.exists():
        return False
    return not anchor or (linked.suffix == ".md" and anchor in anchors(linked))


@dataclass
class Block:
    language: str
    # The page's line that has the opening fence, counted from 1.
    line: int
    code: str
    run_by: str | None

    @property
    def is_plain(self):
        """Whether test_guides.py has to run it."""
        return self.language in ("sh", "python") and not self.run_by and not UNTESTED.match(self.code)


def blocks(page):
    lines = page.read_text().splitlines()
    for token in parse(page):
        if token.type == "fence":
            index = token.map[0]
            marker = RUN_BY.fullmatch(lines[index - 1].strip())
            yield Block(token.info.strip(), index + 1, token.content, marker and marker[1])


def script(page):
    """A page's plain blocks as one bash script. Each line keeps its number, so that a failure names the page's line."""
    lines = [f"""trap 'echo "{page.name}:$LINENO failed" >&2' ERR"""]
    for block in blocks(page):
        if not block.is_plain:
            continue
        lines += [""] * (block.line - 1 - len(lines))
        if block.language == "python":
            # The E2B SDK finds a build's files beside the program, so the program has to be a file.
            lines += ["cat >block.py <<'END_OF_BLOCK' && python3 block.py", *block.code.splitlines(), "END_OF_BLOCK"]
        else:
            lines += ["", *block.code.splitlines()]
    return "\n".join(lines) + "\n"


def promised_output(page):
    """The text of each `# prints:` comment in a page's plain blocks, in order."""
    return [text for block in blocks(page) if block.is_plain for text in PRINTS.findall(block.code)]
