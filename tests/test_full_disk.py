"""A file that cannot be written whole is left as it was, and a later attempt succeeds."""

import runpy
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from fixtures import RELEASE

import falchion as fl
from falchion.cli import main

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    """As on a full disk, a write stops after `size` bytes of a file and raises OSError."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # An import would leave a truncated .pyc.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_cache_export_keeps_the_old_bundle(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "cache"))
    export = ["cache", "export", str(tmp_path / "tuned.zip")]
    assert main(["cache", "import", str(RELEASE / "bundle.zip")]) == main(export) == 0
    before = files_in(tmp_path)
    with room_for(100):
        assert main(export) == 1
    assert "tuned.zip" in capsys.readouterr().err and files_in(tmp_path) == before


def export_layer(folder, activation):
    plan = fl.Gemm(element=np.float32)
    plan.activation = activation
    fl.emit.pytorch(plan.construct(), "layer", 90, sourcedir=folder)


def run_layer(folder):
    run = fl.emit.load((folder / "layer/operation.json").read_text())
    return run(np.float32([[-2]]), np.float32([[3]])).item()


@pytest.mark.parametrize("size", [0, 320, 400], ids=["first file", "second file", "third file"])
@pytest.mark.parametrize("is_new", [False, True])
def test_emit_keeps_the_old_package_and_can_be_repeated(is_new, size, tmp_path, on_the_cpu):
    if not is_new:
        export_layer(tmp_path, "relu")
    before = files_in(tmp_path)
    with pytest.raises(fl.Error, match="no package can be written"), room_for(size):
        export_layer(tmp_path, "identity")
    assert is_new or (files_in(tmp_path) == before and run_layer(tmp_path) == 0)
    export_layer(tmp_path, "identity")
    assert run_layer(tmp_path) == -6


def test_emit_can_be_repeated_after_it_was_killed(tmp_path, monkeypatch, on_the_cpu):
    def die(descriptor):
        killed.setattr(Path, "unlink", lambda path: None)  # A killed process cleans nothing up.
        raise SystemExit

    with pytest.raises(SystemExit), monkeypatch.context() as killed:
        killed.setattr("os.fsync", die)
        export_layer(tmp_path, "identity")
    assert files_in(tmp_path)
    export_layer(tmp_path, "identity")
    assert run_layer(tmp_path) == -6


def test_the_cost_models_measurements_are_kept(tmp_path, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/fit_cost_model.py"))
    monkeypatch.setattr(fl, "tune", lambda *_, **__: SimpleNamespace(microseconds={fl.Config(): 1.0}))
    file = tmp_path / "times.json"
    file.write_text("an hour of measurements")
    with pytest.raises(OSError), room_for(10):
        script["measure"](SimpleNamespace(seed=0, shapes=1, device="emulator", file=file))
    assert files_in(tmp_path) == {file: b"an hour of measurements"}


def test_cache_build_does_not_claim_binaries_that_were_not_stored(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    with room_for(1000):
        assert main(["cache", "build", "sm_80", "16x64x64", "--configs", "1"]) == 1
    printed = capsys.readouterr()
    assert "cannot build" in printed.err and "Built" not in printed.out and not files_in(tmp_path)


def test_the_emulator_names_the_folder_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    a = np.ones((8, 8), np.float32)
    with pytest.raises(fl.DeviceError, match="TMPDIR"), room_for(100):
        fl.matmul(a, a, epilogue=lambda x: x * 0.8125 - 77, device="emulator")
