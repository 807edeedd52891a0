"""Figures, and how they are printed."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any, Callable, Iterable

Figures = dict[str, float]
REPEATS = 5


@dataclass
class Result:
    """`value` is held against `limit`: as a ratio to `baseline` if there is one."""

    work: str
    unit: str
    value: float
    limit: float
    at_least: bool = False
    baseline_name: str | None = None
    baseline: float | None = None
    p99: float | None = None
    baseline_p99: float | None = None
    worst: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.value / self.baseline

    @property
    def met(self) -> bool:
        figure = self.value if self.ratio is None else self.ratio
        return figure >= self.limit if self.at_least else figure <= self.limit

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "ratio": self.ratio, "met": self.met}


def in_turns(*measures: Callable[[], Figures], repeats: int = REPEATS) -> list[Figures]:
    """Runs the measures in turn, so that drift hits all alike, and gives the medians of each."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [{name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for runs in zip(*rounds)]


def latency(work: str, own: Figures, baseline_name: str, baseline: Figures, limit: float) -> Result:
    return Result(work, "us", own["median"] / 1e3, limit, False, baseline_name,
                  baseline["median"] / 1e3, own["p99"] / 1e3, baseline["p99"] / 1e3)


def rate(work: str, own: Figures, baseline_name: str, baseline: Figures, limit: float,
         size: int | None = None) -> Result:
    """From times per operation. The 99th percentile is the slow end."""
    unit, scale = ("M/s", 1e3) if size is None else ("GB/s", size)
    return Result(work, unit, scale / own["median"], limit, True, baseline_name,
                  scale / baseline["median"], scale / own["p99"] if "p99" in own else None,
                  scale / baseline["p99"] if "p99" in baseline else None)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(results: Iterable[Result]) -> str:
    """In Markdown, padded to read well on a terminal too."""
    rows = [["Work", "Unit", "Figure", "p99", "Baseline", "Its figure", "Its p99", "Ratio",
             "Target", "Met"]]
    for result in results:
        target = f"{'>=' if result.at_least else '<='} {number(result.limit)}"
        worst = "" if result.worst is None else f" (max {number(result.worst)})"
        rows.append([result.work, result.unit, number(result.value) + worst, number(result.p99),
                     result.baseline_name or "", number(result.baseline),
                     number(result.baseline_p99), number(result.ratio),
                     target + ("" if result.ratio is None else "x"), "yes" if result.met else "NO"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
