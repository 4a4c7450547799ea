"""The manual's Python blocks."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
_BLOCK = re.compile(r"(?:<!-- (from|write|append): (\S+) -->\n)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    how: str  # empty for a block that is run as it stands
    path: str
    code: str


def blocks(page):
    return [Block(*parts) for parts in _BLOCK.findall(page.read_text())]
