"""Checks the cost model against measurements, and fits its constants.

python benchmarks/fit_cost_model.py measure times.json    # on a GPU
python benchmarks/fit_cost_model.py fit times.json        # anywhere
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

import falchion as fl
from falchion import devices, tuner
from falchion.arrays import Layout
from falchion.codegen.families import FAMILIES, kernel_for
from falchion.codegen.schedule import Schedule
from falchion.core.dtypes import BF16
from falchion.core.files import write_atomically
from falchion.core.target import Target
from falchion.lowering import lower
from falchion.tuner import cost, ranking
from falchion.tuner.workload import workload_of

VERSION = 1
SOFTNESS = 0.025  # Predictions whose log ratio is below this count as nearly tied.
PULL = 0.012  # Regularises towards the current constants, for those that the data barely constrains.


def operands(shape, layout):
    m, n, k = shape
    return [
        Layout(BF16, (rows, columns), (2 * columns, 2) if order == "r" else (2, 2 * rows))
        for (rows, columns), order in zip(((m, k), (k, n)), layout, strict=True)
    ]


def measure(options):
    """The file is written after each shape, so that a run which is cut short is still of use."""
    generator, target, rows = random.Random(options.seed), devices.get_target(options.device), []
    for _ in range(options.shapes):
        shape = [8 * round(2 ** generator.uniform(least, 13.3) / 8) for least in (3, 8, 8)]
        layout = generator.choice(["rc", "rc", "rr", "cr"])
        call = fl.matmul, *operands(shape, layout)
        family = fl.Config(family=fl.explain(*call, device=options.device).config.family)
        result = fl.tune(*call, config=family, device=options.device, mode="exhaustive", again=True)
        times = [(config.given(), taken) for config, taken in result.microseconds.items()]
        rows.append({"shape": shape, "layout": layout, "microseconds": times})
        text = json.dumps({"version": VERSION, "target": asdict(target), "rows": rows})
        write_atomically(options.file, text.encode())
        print(shape, layout, f"default {times[0][1]:.1f} µs, best {min(t for _, t in times):.1f}", flush=True)
    print("default over best,", summary([Row(fields, target) for fields in rows]))


class Row:
    def __init__(self, fields, target):
        self.name, arrays = (
            f"{fields['shape']} {fields['layout']}",
            operands(fields["shape"], fields["layout"]),
        )
        self.lowered = lower(fl.explain(fl.matmul, *arrays, device="cpu").problem, target)
        measured = sorted(fields["microseconds"], key=lambda pair: pair[0]["swap"])
        self.times = {fl.Config(**config): taken for config, taken in measured}
        self.best = min(self.times.values())
        self.kernels = [kernel_for(self.lowered.main(x.swap).traits, x, target) for x in self.times]

    def default_speed(self):
        ranking.table_for.cache_clear()  # The constants may have changed.
        ranked = tuner.candidates(self.lowered)
        return self.best / next(self.times[config] for config in ranked if config in self.times)

    def predictions(self):
        for swap in (False, True):
            if kernels := [kernel for kernel in self.kernels if kernel.config.swap == swap]:
                gemm, model = workload_of(self.lowered.main(swap), swap), cost.CostModel(kernels)
                schedule = Schedule(gemm.extents, model.tiling, cost.ARRAYS)
                schedule.split(np.array([kernel.config.split_k for kernel in kernels]))
                yield from model.estimate(gemm, model.tile_costs(gemm.extents, schedule)).seconds

    def errors(self):
        """The chosen config's regret weighs most, then the fast configs' order, then the overall scale."""
        measured, predicted = np.array(list(self.times.values())), 1e6 * np.array(list(self.predictions()))
        error, weights = np.log(predicted / measured), (self.best / measured) ** 4
        common = np.average(error, weights=weights)
        ranks = np.log(predicted / [ranking.PREFERENCE if x.is_preferred else 1 for x in self.kernels])
        loss = np.average(np.log(measured / self.best), weights=np.exp((ranks.min() - ranks) / SOFTNESS))
        return [*np.sqrt(weights / weights.sum()) * (error - common), common / 4, np.sqrt(loss + 1e-3) / 2]


def summary(rows):
    speeds = {row.name: row.default_speed() for row in rows}
    mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.get)
    return f"geometric mean {mean:.3f}, worst {speeds[worst]:.3f} ({worst})"


def fit_constants(rows, steps=8):
    """Damped Gauss-Newton on the constants' logarithms. Returns each one's name, old value and new."""
    tables = {"": vars(cost), "ACCESS_CLOCKS": cost.ACCESS_CLOCKS}
    tables |= {name: vars(sys.modules[family.__module__]) for name, family in FAMILIES.items()}
    places = [
        (table, key, f"{name}[{key}]" if name else key)
        for name, table in tables.items()
        for key, value in table.items()
        if type(value) is float and value > 0 and (not isinstance(key, str) or key.isupper())
    ]
    start = np.log([table[key] for table, key, _ in places])

    def residuals(point):
        for (table, key, _), value in zip(places, np.exp(point), strict=True):
            table[key] = float(value)
        return np.array([error for row in rows for error in row.errors()] + list(PULL * (point - start)))

    point = start
    for _ in range(steps):
        here = residuals(point)
        slopes = np.array([(residuals(point + 1e-3 * axis) - here) / 1e-3 for axis in np.eye(len(point))])
        step = np.linalg.lstsq(slopes.T, -here, rcond=None)[0].clip(-0.7, 0.7)
        trials = [point + share * step for share in (0, 0.1, 0.5, 1)]
        point = min(trials, key=lambda trial: np.sum(residuals(trial) ** 2))
    residuals(point)
    return zip([name for *_, name in places], np.exp(start), np.exp(point), strict=True)


def fit(options):
    data = json.loads(options.file.read_text())
    if data["version"] != VERSION or len(data["rows"]) < 2:
        raise SystemExit(f"{options.file} is not a version {VERSION} file with two shapes or more")
    rows = [Row(fields, Target(*data["target"].values())) for fields in data["rows"]]
    parts = {"fitted": rows[::2], "held-out": rows[1::2]}

    def report(constants):
        for name, part in parts.items():
            print(f"{constants} constants, {len(part)} {name} shapes: default over best, {summary(part)}")

    report("today's")
    for name, old, new in fit_constants(parts["fitted"]):
        if abs(new / old - 1) > 0.01:
            print(f"  {name} = {new:.3g}  # was {old:.3g}")
    report("new")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--shapes", type=int, default=80, help="how many to measure; half are held out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:  # So that the user's records are neither used nor changed.
        os.environ["FALCHION_CACHE_DIR"] = folder
        {"measure": measure, "fit": fit}[arguments.action](arguments)
