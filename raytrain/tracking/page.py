"""Self-contained HTML: tables, charts and pictures, with all text escaped."""

import base64
import math
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]
_COLOURS = ("#1f6fb5", "#e07b00", "#2e9e4f", "#c23b80", "#6b5bd2", "#777777")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 380, 220, 58, 36, 12
_MAX_POINTS = 600
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em auto; max-width: 1200px; padding: 0 1em; color: #222 }
figure { display: inline-block; margin: 0 12px 16px 0; vertical-align: top }
figcaption { font-weight: 600; max-width: 380px } figcaption span { font-weight: 400; margin-left: .7em }
img { max-width: 100% } svg text { font-size: 11px; fill: #555 }
pre { background: #f5f5f5; padding: 1em; overflow: auto }
table { border-collapse: collapse } td, th { padding: 3px 14px 3px 0; text-align: left; border-bottom: 1px solid #ddd }
.columns { display: flex; flex-wrap: wrap; gap: 1em 3em; align-items: start; overflow-x: auto }
.confusion td { text-align: right; padding: 3px 8px } .confusion span { writing-mode: vertical-rl }
"""


def page(title: str, sections: Mapping[str, str]) -> bytes:
    body = "".join(f"<h2>{escape(heading)}</h2>{content}" for heading, content in sections.items() if content)
    head = f'<meta charset="utf-8"><link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
    html = f'<!doctype html><html lang="en"><head>{head}</head><body><h1>{escape(title)}</h1>{body}</body></html>'
    return html.encode()


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def columns(parts: Sequence[str]) -> str:
    return f'<div class="columns">{"".join(parts)}</div>' if any(parts) else ""


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def confusion(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> str:
    """A cell is as dark as its share of its row."""
    header = "".join(f"<th><span>{escape(name)}</span></th>" for name in classes)
    rows = [f"<tr><th>true, down; predicted, across</th>{header}</tr>"]
    for name, row in zip(classes, counts, strict=True):
        total = max(1, sum(row))
        cells = (f'<td style="background:rgb(31 111 181/{0.6 * count / total:.2f})">{count:,}</td>' for count in row)
        rows.append(f"<tr><th>{escape(name)}</th>{''.join(cells)}</tr>")
    return f'<table class="confusion">{"".join(rows)}</table>'


def listing(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def picture(caption: str, png: bytes) -> str:
    image = f'<img alt="{escape(caption)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"


def chart(title: str, series: Mapping[str, Points], x_label: str = "step", joined: bool = True) -> str:
    series = {name: points[:: math.ceil(len(points) / _MAX_POINTS)] for name, points in series.items() if points}
    if not series:
        return ""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    to_x, to_y = _Axis(xs, _LEFT, _WIDTH - 2 * _MARGIN), _Axis(ys, _HEIGHT - _BOTTOM, _MARGIN)
    shapes = [f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>']
    for tick in to_y.ticks():
        shapes.append(f'<path d="M{_LEFT} {to_y(tick)}H{_WIDTH - _MARGIN}" stroke="#e4e4e4"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{to_y(tick) + 4}" text-anchor="end">{tick:.6g}</text>')
    for tick in to_x.ticks():
        shapes.append(f'<text x="{to_x(tick)}" y="{_HEIGHT - 20}" text-anchor="middle">{tick:.6g}</text>')
    legend = ""
    for index, (name, points) in enumerate(series.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        placed = [(to_x(x), to_y(y)) for x, y in points]
        if joined:
            line = " ".join(f"{x},{y}" for x, y in placed)
            shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if not joined or len(placed) <= 20:
            shapes += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in placed]
        legend += f' <span style="color:{colour}">{escape(name)}</span>' if name else ""
    drawing = f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}{legend}</figcaption>{drawing}</figure>"


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.low, self.high, self.start, self.end = min(values), max(values), start, end
        if math.isclose(self.low, self.high):
            margin = abs(self.low) / 10 or 1
            self.low, self.high = self.low - margin, self.high + margin

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        power = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
        gap = next(power * factor for factor in (1, 2, 5, 10) if (self.high - self.low) / (power * factor) <= 5.01)
        return [index * gap for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
