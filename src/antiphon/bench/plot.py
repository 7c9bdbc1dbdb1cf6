"""Latency against load, as an SVG: a panel for each latency, and a line for each statistic."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.sax.saxutils import escape

_TITLES = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "audio_ttfp_ms": "Time to first audio",
    "e2el_ms": "Whole request",
}
_COLOURS = ("#1f6fb2", "#c2571a")
_LEFT, _TOP, _HEIGHT, _STEP, _PANEL_HEIGHT = 70, 90, 150, 110, 225
_TICKS = 4


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    shown = escape("".join(filter(str.isprintable, words)))
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{shown}</text>'


def drawing(width: int, height: int, shapes: Sequence[str]) -> str:
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _tick(largest: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(largest, 0.01) / _TICKS))
    return next(power * step for step in (1, 2, 2.5, 5, 10, 20) if power * step * _TICKS >= largest)


def _panel(title: str, loads: Sequence[str], lines: Sequence[Mapping[int, float]], width: int) -> list[str]:
    tick = _tick(max(value for line in lines for value in line.values()))
    places = [_LEFT + width * (index + 0.5) / len(loads) for index in range(len(loads))]
    shapes = [text(_LEFT, -14, f"{title}, ms", "start")]
    shapes += [text(x, _HEIGHT + 20, load) for x, load in zip(places, loads, strict=True)]
    for step in range(_TICKS + 1):
        y = _HEIGHT * (1 - step / _TICKS)
        shapes.append(f'<path d="M{_LEFT} {y}h{width}" stroke="#ddd"/>')
        shapes.append(text(_LEFT - 8, y + 4, f"{step * tick:,.10g}", "end"))
    for line, colour in zip(lines, _COLOURS, strict=True):
        points = [(places[index], _HEIGHT * (1 - value / tick / _TICKS)) for index, value in line.items()]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>' for x, y in points]
    return shapes


def latency_plot(title: str, loads: Sequence[str], results: Sequence[Mapping[str, Any]], tail: str) -> str:
    """`tail` names a percentile, as in `p99`. A load at which every request failed has no point."""
    width, top = max(4, len(loads)) * _STEP, _TOP
    shapes = [text(_LEFT, 24, title, "start")]
    for index, (kind, colour) in enumerate(zip(("median", tail), _COLOURS, strict=True)):
        shapes.append(text(_LEFT + 90 * index, 46, f"● {kind}", "start", colour))
    for name, heading in _TITLES.items():
        keys = f"median_{name}", f"{tail}_{name}"
        lines = [{index: each[key] for index, each in enumerate(results) if key in each} for key in keys]
        if lines[0]:
            shapes += [f'<g transform="translate(0 {top})">', *_panel(heading, loads, lines, width), "</g>"]
            top += _PANEL_HEIGHT
    return drawing(_LEFT + width + 20, top - 30, shapes)
