"""Draws the chart of docs/performance.md: a dot for each row's speed-up, and a bar for each suite's mean.

python benchmarks/chart.py bench.json > docs/speed.svg    # from `falchion bench ... --json`
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from html import escape
from pathlib import Path

LEFT, WIDTH, TOP, LINE = 150, 600, 50, 22
TICKS = (0.5, 0.7, 1, 1.5, 2, 3, 5, 8)
WIN, LOSS, INK = "#1f6fb2", "#d1452e", "#333"


def x_of(speedup):
    share = math.log(speedup / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + WIDTH * min(max(share, -0.02), 1.02), 1)


def text(x, y, words, anchor):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{INK}">{escape(words)}</text>'


def line(x, top, bottom, colour, width):
    return f'<path d="M{x} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def chart(run):
    suites = defaultdict(list)
    for result in run["results"]:
        if result["speedup"]:
            suites[result["row"]["suite"]].append(result["speedup"])
    bottom = TOP + LINE * len(suites)
    parts = [text(LEFT, 18, f"The fastest peer's time over Falchion's, on an {run['gpu']}", "start")]
    for tick in TICKS:
        parts.append(line(x_of(tick), TOP - 6, bottom, INK if tick == 1 else "#ddd", 1))
        parts.append(text(x_of(tick), TOP - 12, str(tick), "middle"))
    for index, (suite, speedups) in enumerate(suites.items()):
        y, mean = TOP + LINE * index + LINE // 2, statistics.geometric_mean(speedups)
        parts += [text(LEFT - 24, y + 4, suite, "end"), text(LEFT + WIDTH + 50, y + 4, f"{mean:.2f}", "end")]
        parts += [
            f'<circle cx="{x_of(s)}" cy="{y}" r="4" fill="{WIN if s >= 1 else LOSS}" opacity=".6"/>'
            for s in speedups
        ]
        parts.append(line(x_of(mean), y - 8, y + 8, INK, 2))
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
