import subprocess
import sys
from dataclasses import replace

import pytest

import falchion as fl
from falchion.cli import doctor, main
from falchion.core.target import TYPICAL
from falchion.devices import cache
from falchion.devices.cuda import driver, nvrtc


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "[cache]"))
    return tmp_path / "[cache]"


@pytest.fixture
def no_driver(monkeypatch):
    def missing(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr("cuda.bindings.driver.cuInit", missing)
    monkeypatch.setattr(driver, "_started_in", None)


def pretend_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setattr(driver, "gpu_count", lambda: len(capabilities))
    monkeypatch.setattr(driver, "describe_gpu", lambda gpu: ("A GPU", TYPICAL[capabilities[gpu]]))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"falchion {fl.__version__}\n"


def test_the_module_is_the_command_and_help_needs_no_torch():
    program = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('falchion', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program, "bench", "-h"], capture_output=True, text=True)
    assert result.returncode == 0 and "gemm.large" in result.stdout and "--family" in result.stdout


def test_cache_shows_and_clears(empty_cache, capsys):
    cache.cached_binary(["key"], lambda: bytes(2**20))
    assert [main(["cache"]), main(["cache", "clear"]), main(["cache", "show"])] == [0, 0, 0]
    assert capsys.readouterr().out.splitlines() == [
        f"{empty_cache} holds 1 binary (1.0 MiB) of at most 1024 MiB, and 0 records",
        f"Removed 1 binary (1.0 MiB) from {empty_cache}",
        f"{empty_cache} holds 0 binaries (0.0 MiB) of at most 1024 MiB, and 0 records",
    ]


def test_demo_says_where_it_ran(device, monkeypatch, capsys):
    if device == "emulator":
        monkeypatch.setattr("falchion.cli.demo.SIZE", 128)
    monkeypatch.setenv("FALCHION_DEVICE", device)
    assert main(["demo"]) == 0
    assert f" on {device}" in capsys.readouterr().out


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    monkeypatch.setattr(fl.op.Gemm, "run", lambda *arguments: None)
    assert main(["demo"]) == 1
    assert "are wrong" in capsys.readouterr().err


def test_doctor_gives_the_exceptions_diagnosis_and_checks_the_rest(no_driver, empty_cache, capsys):
    with pytest.raises(fl.DeviceError) as raised:
        driver.start()
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert all(line in out for line in str(raised.value).splitlines())
    assert out.count("FAIL") == 1 and str(empty_cache) in out
    assert "ok   compile" in out and "on cpu is right" in out
    assert not list(empty_cache.iterdir())


def test_doctor_judges_each_gpu(monkeypatch, capsys):
    pretend_gpus(monkeypatch, 70, 80)
    compiler = replace(nvrtc.compiler(), capabilities=(75, 80, 90))
    monkeypatch.setattr(nvrtc, "compiler", lambda: compiler)
    monkeypatch.setattr(doctor, "_multiply", lambda device: f"on {device}")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "FAIL GPU 0" in out and "nvidia-cuda-nvrtc-cu12" in out and "on cuda:0" not in out
    assert "ok   GPU 1" in out and "for sm_80" in out and "on cuda:1" in out


def test_doctor_finds_a_bad_cache_and_a_wrong_result(no_driver, empty_cache, monkeypatch, capsys):
    empty_cache.write_text("a file")
    monkeypatch.setattr(fl, "matmul", lambda *arguments, **keywords: None)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "FAIL cache" in out and "FALCHION_CACHE_DIR" in out and "FAIL run" in out


@pytest.mark.gpu
def test_doctor_passes_on_a_gpu(capsys):
    assert main(["doctor"]) == 0
    assert "on cuda:0 is right" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", ["", "64X64X64 --type F16", "GEMM.LARGE --type bfloat16"])
def test_bench_accepts_its_arguments_and_says_that_it_needs_a_gpu(arguments, no_driver, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert "bench needs a GPU" in capsys.readouterr().err


def test_bench_says_that_it_needs_torch(monkeypatch, capsys):
    pretend_gpus(monkeypatch, 90)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench"]) == 1
    assert "pip install torch" in capsys.readouterr().err
