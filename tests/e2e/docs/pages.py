"""Parses the README and the pages under docs/.

The tests run every fenced block, unless the line above it is `<!-- not run: REASON -->`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class Block:
    """A fenced code block. `section` is `PAGE#ANCHOR` of the heading above it."""

    section: str
    language: str
    text: str
    is_runnable: bool

    def __str__(self):
        return self.section


class Page:
    """A Markdown page, with its heading anchors, fenced blocks, link targets and inline code spans."""

    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))
        self.text = path.read_text()
        self.anchors, self.blocks, self.links, self.code_spans = [], [], [], []
        tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        for previous, token in zip([tokens[-1], *tokens], tokens, strict=False):
            if previous.type == "heading_open":
                self.anchors.append(re.sub(r"[^\w -]", "", token.content.lower()).replace(" ", "-"))
            if token.type == "fence":
                is_runnable = not re.fullmatch(r"<!-- not run: \S.* -->\n", previous.content)
                self.blocks.append(Block(f"{self.name}#{self.anchors[-1]}", token.info, token.content, is_runnable))
            for child in token.children or ():
                if child.type in ("link_open", "image"):
                    self.links.append(child.attrs.get("href") or child.attrs["src"])
                elif child.type == "code_inline":
                    self.code_spans.append(child.content)

    def __str__(self):
        return self.name


PAGES = {page.name: page for page in map(Page, [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))])}


def list_blocks(language, *, page_name=None):
    pages = [PAGES[page_name]] if page_name else PAGES.values()
    return [block for page in pages for block in page.blocks if block.language == language]
