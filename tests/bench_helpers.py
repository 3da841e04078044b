"""Stand-ins for the benchmark's jobs, which its new processes import by name."""

import os
import time
from pathlib import Path

from falchion.cli.bench.report import Timed

REPORT = [
    "mm bfloat16 (8, 4) x (4, 2) fuses bias, relu",
    "mm bfloat16 (s0, 4) x (4, (s1//2)) runs on Falchion as it was written",
    "mm bfloat16 (8, 4) x (4, 2) is left to PyTorch: it runs on Falchion more slowly",
    "scaled_dot_product_attention bfloat16 (8, 4) x (8, 4) is left to PyTorch: it is attention",
]


def logged(log, name, fault=None):
    """Writes down each stage that it reaches."""
    for stage in ("prepared", "timed"):
        if fault == f"raises before it is {stage}":
            raise ValueError("broken")
        if fault == f"exits before it is {stage}":
            os._exit(3)
        if fault == f"hangs before it is {stage}":
            time.sleep(600)
        with Path(log).open("a") as file:
            print(name, stage, file=file)
        yield {stage: True}


def steady(model, device, offload, profile):
    print("noise, which must stay out of the JSON", flush=True)
    yield {"fusion_report": REPORT, "notes": [f"{offload} {profile}"]}
    yield {"microseconds": 10, "peers": {"compiled": 80 if model.trains else 5}}
    yield {
        "graph": Timed(microseconds=4, peers={"compiled": 6}) if model.trains else Timed(notes=["no graph"])
    }
    if model.phase == "lora":
        raise ValueError("wrong in a graph")


def first(model, device, offload, backend):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FALCHION_CACHE_DIR"):
        Path(os.environ[name], "used").touch(exist_ok=False)
    yield {}
    is_wrong = backend == "falchion" and model.library == "timm"
    yield {"time": 30 if backend == "falchion" else 20, "norms": [1, 2 + is_wrong]}
