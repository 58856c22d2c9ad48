"""Watchword's figures divided by a rival's, as SVG. The axis is logarithmic, so half and double are equally long."""

import math
from collections.abc import Iterator, Mapping

from bench.figures import FIGURES, HAPROXY, TITLES

_WIDTH, _ROW, _TOP, _BOTTOM = 900, 44, 64, 36
_LEFT, _RIGHT = 336, 720  # of the plot, between the titles and the verdicts
_INK, _MUTED, _GRID, _BETTER, _WORSE = "#1f2328", "#59636e", "#d8dee4", "#1f6feb", "#d4730b"
_KEY = "Each bar runs from the rival's figure to Watchword's."
_HBONE_KEY = " The thin bar is Watchword over HBONE."


def chart(ratios: Mapping[str, float], over_hbone: Mapping[str, float] = {}, rival: str = HAPROXY) -> str:
    height = _TOP + _ROW * len(ratios) + _BOTTOM
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif">',
            '<rect width="100%" height="100%" fill="white"/>',  # for dark pages
            _text(16, 28, f"Watchword ÷ {TITLES[rival]}", size=17),
            _text(16, 47, _KEY + (_HBONE_KEY if over_hbone else ""), _MUTED),
            *_plot(ratios, over_hbone, height - _BOTTOM),
            "</svg>\n",
        ]
    )


def _plot(ratios: Mapping[str, float], over_hbone: Mapping[str, float], bottom: int) -> Iterator[str]:
    powers = [math.log2(ratio) for ratio in (1, *ratios.values(), *over_hbone.values()) if ratio]
    lowest, highest = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1

    def x(ratio: float) -> float:
        power = math.log2(ratio) if ratio else lowest  # The bar of a zero runs to the edge.
        return _LEFT + (_RIGHT - _LEFT) * (power - lowest) / (highest - lowest)

    for power in range(lowest, highest + 1):
        yield _line(x(2**power), _TOP, x(2**power), bottom, _GRID if power else _MUTED, 1)
        yield _text(x(2**power), bottom + 18, f"1/{2**-power}" if power < 0 else f"{2**power}", _MUTED, anchor="middle")
    for row, (name, ratio) in enumerate(ratios.items()):
        figure, y = FIGURES[name], _TOP + _ROW * (row + 0.5)
        colour, verdict = (_BETTER, "ahead") if (ratio > 1) == figure.higher_is_better else (_WORSE, "behind")
        yield _text(16, y - 2, figure.title, size=14)
        yield _text(16, y + 13, f"{'higher' if figure.higher_is_better else 'lower'} is better", _MUTED, size=11)
        yield _line(x(1), y, x(ratio), y, colour, 18)
        yield _text(_RIGHT + 56, y + 5, f"{ratio:.2f}", size=14, anchor="end")
        yield _text(_RIGHT + 68, y + 5, verdict, colour, size=14)
        if (hbone := over_hbone.get(name)) is not None:
            yield _line(x(1), y + 15, x(hbone), y + 15, _MUTED, 5)
            yield _text(_RIGHT + 56, y + 19, f"{hbone:.2f}", _MUTED, size=11, anchor="end")
            yield _text(_RIGHT + 68, y + 19, "over HBONE", _MUTED, size=11)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, words: str, colour: str = _INK, size: int = 12, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}" font-size="{size}" text-anchor="{anchor}">{words}</text>'
