"""Charts, as the points and the axes that a page draws."""

import math
from dataclasses import dataclass

_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 450, 16, 230


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str
    text: str = ""
    best: bool = False
    hollow: bool = False


@dataclass(frozen=True)
class Axis:
    """Between two round numbers, drawn between two pixel positions."""

    name: str
    ticks: list[float]
    start: float
    end: float
    limit: float | None = None

    @classmethod
    def over(
        cls, name: str, values: list[float], limit: float | None, pixels: tuple[int, int], from_zero: bool
    ) -> "Axis":
        """A limit far from every value is left out, since it would squeeze them together."""
        limit = limit if limit is not None and 0 <= limit <= 3 * max(values) else None
        values = values if limit is None else [*values, limit]
        low, high = 0 if from_zero else min(values), max(values)
        span = high - low or abs(high) / 100 or 1.0
        unit = 10 ** math.floor(math.log10(span / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= span)
        first = math.floor(low / step + 1e-9)
        ticks = range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)
        return cls(name, [step * index for index in ticks], *pixels, limit)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + (self.end - self.start) * share, 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[Point]]
    joined: bool = True
    note: str = ""

    @classmethod
    def of(
        cls,
        title: str,
        x_name: str,
        y_name: str,
        lines: dict[str, list[Point]],
        limits: tuple[float | None, float | None] = (None, None),
        from_zero: bool = True,
    ) -> "Chart":
        points = [point for line in lines.values() for point in line]
        x = Axis.over(x_name, [point.x for point in points], limits[0], (_LEFT, _RIGHT), from_zero)
        y = Axis.over(y_name, [point.y for point in points], limits[1], (_BOTTOM, _TOP), from_zero)
        return cls(title, x, y, lines)


@dataclass(frozen=True)
class Bar:
    name: str
    parts: dict[str, float]
    """Each one's size, by its caption."""
