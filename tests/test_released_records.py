"""Tuning records and bundles that the release wrote are found and used. `unzip -p` shows their keys."""

import zipfile
from functools import partial

import pytest
from fixtures import RELEASE, calls, contents

import falchion as fl
from falchion.cli import main

BUNDLE = RELEASE / "bundle.zip"
# None is what the cost model chose, so a record that is missed shows.
RECORDED = {name: [fl.Config(**x) for x in configs] for name, configs in contents()["configs"].items()}


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    fl.reload()
    yield tmp_path / "cache"
    fl.reload()


@pytest.fixture
def released_cache(empty_cache):
    """The records as the release left them on disk: a bundle has them under the same names."""
    with zipfile.ZipFile(BUNDLE) as archive:
        archive.extractall(empty_cache, [name for name in archive.namelist() if name.startswith("records/")])


def assert_recorded(name, results):
    assert [result.config for result in results] == RECORDED[name]
    assert not any(result.microseconds for result in results), "it was tuned again"


@pytest.mark.parametrize("name", calls.CALLS)
def test_a_call_takes_its_recorded_config(name, released_cache):
    function, operands, keywords = calls.CALLS[name]
    assert [fl.explain(function, *operands, **keywords).config] == RECORDED[name]
    assert_recorded(name, [fl.tune(function, *operands, **keywords, mode="first")])


@pytest.mark.parametrize("tune", calls.PLANS)
def test_a_plan_takes_its_recorded_config(tune, released_cache):
    assert_recorded(tune.__name__, [tune(mode="first")])


def test_a_training_step_runs_on_its_recorded_configs(released_cache):
    torch = pytest.importorskip("torch")
    with fl.tuning(mode="first") as results:
        got = calls.training_step(partial(fl.torch.linear, activation="relu"))
    assert_recorded("training_step", results)
    exact = calls.training_step(lambda *leaves: torch.nn.functional.linear(*leaves).relu())
    torch.testing.assert_close(got, exact, rtol=0, atol=0)


def test_a_bundle_is_imported_whole_and_used(empty_cache, tmp_path):
    function, operands, keywords = calls.CALLS["dgrad strided"]
    assert [fl.explain(function, *operands, **keywords).config] != RECORDED["dgrad strided"]
    assert main(["cache", "import", str(BUNDLE)]) == 0
    fl.reload()
    assert [fl.explain(function, *operands, **keywords).config] == RECORDED["dgrad strided"]

    assert main(["cache", "export", str(tmp_path / "again.zip")]) == 0
    with zipfile.ZipFile(BUNDLE) as old, zipfile.ZipFile(tmp_path / "again.zip") as new:
        assert sorted(new.namelist()) == sorted(old.namelist())
        (cubin,) = (name for name in old.namelist() if name.endswith(".cubin"))
        assert new.read(cubin) == old.read(cubin)
