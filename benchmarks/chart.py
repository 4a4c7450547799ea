"""The peers' table as an SVG bar chart."""

import math
from html import escape

from .peers import CONTENDERS, US, Medians
from .stage import shown

_LEFT, _WIDTH, _LINE = 200, 760, 18


def chart(medians: Medians) -> str:
    parts, y = [], 0
    for title, times in medians.items():
        y += _LINE + 8
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name in (name for name in CONTENDERS if name in times):
            y += _LINE
            length = math.ceil((_WIDTH - _LEFT - 70) * times[name] / max(times.values()))
            colour = "#0b7a5c" if name == US else "#aab2bd"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y}">{shown(times[name])}</text>',
            ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 14}" font-family="sans-serif" '
    return "\n".join(
        [f'{opening}font-size="12">', '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )
