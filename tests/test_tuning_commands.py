"""`falchion tune`, workload files, and the files that `falchion cache` exports."""

import hashlib
import json
import subprocess
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import falchion as fl
from falchion.arrays import Layout
from falchion.cli import main
from falchion.core.dtypes import BF16
from falchion.core.target import TYPICAL
from falchion.devices import cache
from falchion.lowering import lower
from falchion.ops.dispatch import forget_calls
from falchion.tuner import cost, ranking, records

FIXTURES = Path(__file__).with_name("fixtures")
SAMPLE = FIXTURES / "bundle-v1.zip"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def own_records(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "records")
    yield
    forget_calls()


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_version_1_bundle_opens_whole_and_survives_a_round_trip(folder, tmp_path, capsys):
    assert main(["cache", "import", str(SAMPLE)]) == 0
    assert "1 record and 1 binary (for sm_90a and CUDA 13)" in capsys.readouterr().out
    assert [records.read(path) for path in records.paths()] == [
        records.parse((FIXTURES / "record-v1.json").read_bytes())
    ]
    assert [cache.read(entry.path)[:4] for entry in cache.entries()] == [b"\x7fELF"]
    cache.cached_binary(["an emulator's"], lambda: b"host code")
    assert main(["cache", "export", str(tmp_path / "again.zip")]) == 0
    assert members(tmp_path / "again.zip") == members(SAMPLE)
    assert main(["cache", "clear"]) == 0 and records.paths()
    assert main(["cache", "clear", "--records"]) == 0 and not records.paths()


def _add(name, data):
    def change(files, manifest):
        files[name], manifest["sha256"][name] = data, hashlib.sha256(data).hexdigest()

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files, manifest: manifest.update(version=2), "version 2"),
        (lambda files, manifest: manifest.pop("sha256"), "missing"),
        (lambda files, manifest: files.popitem(), "missing"),
        (lambda files, manifest: files.update({list(files)[-1]: b"other"}), "checksum"),
        (_add("../outside.json", b"{}"), "neither a record nor a binary"),
        (_add(f"records/{'0' * 16}/1x1x1x1.json", b'{"version": 9}'), "version 9"),
    ],
)
def test_an_unsound_bundle_is_refused_and_nothing_is_stored(change, message, folder, tmp_path, capsys):
    files = members(SAMPLE)
    manifest = json.loads(files.pop("manifest.json"))
    change(files, manifest)
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        for name, data in {"manifest.json": json.dumps(manifest), **files}.items():
            archive.writestr(name, data)
    assert main(["cache", "import", str(tmp_path / "bad.zip")]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.zip"]


def test_a_truncated_or_missing_bundle_is_refused(folder, tmp_path):
    (tmp_path / "cut.zip").write_bytes(SAMPLE.read_bytes()[:-100])
    assert main(["cache", "import", str(tmp_path / "cut.zip")]) == 2
    assert main(["cache", "import", str(tmp_path / "none.zip")]) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tune_takes_shapes_and_files_and_its_records_serve_calls(encoding, own_records, tmp_path, capsys):
    lines = "# Two layers\r\n\r\n32..40X88x72 --layout RR --out-type F16\r\n"
    lines += "\t3x6x5x16 --filters 8x3x3 --kind wgrad\r\n"
    (tmp_path / "model.txt").write_bytes(lines.encode(encoding))
    options = ["--type", "f16", "--mode", "first", "--device", "emulator"]
    assert main(["tune", str(tmp_path / "model.txt"), "2x24x88x72", *options]) == 0
    assert capsys.readouterr().out.count("chosen") == len(records.paths()) == 4
    a, b = np.ones((40, 72), np.float16), np.ones((72, 88), np.float16)
    assert fl.explain(fl.matmul, a, b, device="emulator").reason == "Tuned for these sizes."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("64x64", "is not MxNxK"),
        ("4,096x64x64", "is not MxNxK"),
        ("64x64x64 f16", "is not MxNxK"),
        ("64x64x64 --type f17", "invalid choice"),
        ("1..64x1..64x64", "bad range"),
        ("64..1x64x64", "bad range"),
        ("2x4x4x8 --filters 1..8x3x3", "fixed sizes"),
        ("2x64x64x64 --stride 2", "--filters"),
        ("2x4x4x8 --filters 8x3x3 --layout rc", "--layout rc is for GEMMs"),
        ("2x4x4x8 --filters 8x9x9", "not empty"),
        ("2x4x4x8 --filters 8x3x3 --groups 0", "groups"),
        ("2x4x4x8 --filters 16x3x3 --groups 16", "--groups is 16; expected a divisor of both the 8 channels"),
        ("2x4x4x8 --filters 6x3x3 --groups 4", "--groups is 4; expected a divisor of both"),
        ("2x4x4x8 --filters 8x3", "expected KxRxS"),
        ("4,128x64", "is not MxNxK"),
        ("64x64x64 --out-type f17", "--out-type has type f17"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_tuned(line, message, own_records, tmp_path, capsys):
    (tmp_path / "model.txt").write_text(f"64x64x64\n{line}\n")
    assert main(["tune", str(tmp_path / "model.txt"), "--device", "emulator"]) == 2
    error = capsys.readouterr().err
    assert "line 2" in error and message in error and not records.paths()


def test_the_commands_layout_is_for_gemms_alone(own_records, tmp_path, capsys):
    options = ["--layout", "rr", "--type", "f16", "--mode", "first", "--device", "emulator"]
    assert main(["tune", "3x6x5x16", "--filters", "8x3x3", *options]) == 2
    assert "--layout rr is for GEMMs" in capsys.readouterr().err
    (tmp_path / "model.txt").write_text("40x88x72\n3x6x5x16 --filters 8x3x3\n")
    assert main(["tune", str(tmp_path / "model.txt"), *options]) == 0
    a, b = np.ones((40, 72), np.float16), np.ones((72, 88), np.float16)
    assert fl.explain(fl.matmul, a, b, device="emulator").reason == "Tuned for these sizes."


@pytest.fixture
def tuned_calls(monkeypatch):
    """The shapes and types that `falchion tune` asks for."""
    calls = []

    def tune(function, a, b, out_dtype, **_):
        calls.append((*a.shape, b.shape[-1], a.dtype.name, out_dtype))

    monkeypatch.setattr("falchion.ops.tune", tune)
    return calls


@pytest.mark.parametrize(
    "shape",
    [
        "8X24X16",
        "8\N{MULTIPLICATION SIGN}24\N{MULTIPLICATION SIGN}16",
        "8*24*16",
        "8,24,16",
        "8 x 24 x 16",
        "(8, 24, 16)",
        "8\t24 16",
    ],
)
def test_shapes_as_users_type_them(shape, tuned_calls, tmp_path):
    (tmp_path / "model.txt").write_text(f"{shape} --layout rr\n", "utf-8")
    assert main(["tune", shape, str(tmp_path / "model.txt"), "--device", "emulator"]) == 0
    assert tuned_calls == [(8, 16, 24, "bf16", None)] * 2


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        ("F16 fp16 float16 half", "f16"),
        ("bfloat16 BF16", "bf16"),
        ("FP32 float32", "f32"),
        ("i8 s8 INT8", "i8"),
    ],
)
def test_types_as_users_type_them(spellings, name, tuned_calls):
    for spelling in spellings.split():
        assert (
            main(["tune", "8x24x16", "--type", spelling, "--out-type", spelling, "--device", "emulator"]) == 0
        )
    assert set(tuned_calls) == {(8, 16, 24, name, name)}


def test_build_takes_the_same_spellings(folder, capsys):
    assert main(["cache", "build", "SM_80", "16,64,64", "--type", "float16", "--configs", "1"]) == 0
    assert "for sm_80" in capsys.readouterr().out and cache.entries()


def test_a_shape_that_outgrows_memory_fails_with_a_message(own_records, capsys):
    assert main(["tune", "2000000000x8x2000000000", "--device", "emulator"]) == 1
    assert "out of memory" in capsys.readouterr().err and not records.paths()


def test_an_unknown_type_is_a_bad_argument(capsys):
    assert main(["tune", "64x64x64", "--out-type", "f17", "--device", "emulator"]) == 2
    assert "f17" in capsys.readouterr().err


def test_the_fit_recovers_the_order_of_a_gpu_with_other_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "REDUCTION_CLOCKS", cost.REDUCTION_CLOCKS * 8)
    monkeypatch.setattr(cost, "EXCHANGE_CLOCKS", cost.EXCHANGE_CLOCKS * 8)
    monkeypatch.setattr(ranking, "table_for", ranking.table_for.__wrapped__)
    rows, target = [], TYPICAL[90]
    for m, n, k in [(64, 512, 4096), (64, 768, 8192), (384, 2048, 2048), (128, 256, 4096)]:
        a, b = Layout.dense(BF16, (m, k)), Layout.dense(BF16, (k, n))
        lowered = lower(fl.explain(fl.matmul, a, b, device="cpu").problem, target)
        times = [(x.config.given(), 1e6 * x.seconds) for x in ranking.Ranking(lowered, "sm90", fl.Config())]
        is_fitted = len(rows) % 2 == 0  # The fit's time grows with its configs. Held-out shapes keep all.
        rows.append({"shape": (m, n, k), "layout": "rr", "microseconds": times[::5] if is_fitted else times})
    (tmp_path / "times.json").write_text(json.dumps({"version": 1, "target": asdict(target), "rows": rows}))
    script = Path(__file__).parent.parent / "benchmarks/fit_cost_model.py"
    lines = subprocess.check_output([sys.executable, script, "fit", tmp_path / "times.json"], text=True)
    before, after = (float(x.split("mean ")[1][:5]) for x in lines.splitlines() if "held-out" in x)
    assert before < 0.95 < after
