import errno
import logging
import os
import subprocess
import sys

import pytest

from falchion.core.stats import stats
from falchion.devices import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(key, binary):
    return cache.cached_binary([key], lambda: binary)


def test_a_key_is_built_once_and_counted():
    before = stats()
    assert store("key", b"first") == store("key", b"second") == b"first"
    assert (stats().compiles - before.compiles, stats().cache_hits - before.cache_hits) == (1, 1)


def test_the_boundaries_between_parts_belong_to_the_key():
    keys = [["ab", "c"], ["a", "bc"], ["abc"], ["abc", ""], [b"\xff"]]
    built = [str(key).encode() for key in keys]
    assert [cache.cached_binary(key, str(key).encode) for key in keys] == built


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:30],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-1] + b"?",
        lambda data: data.replace(b"binary 1", b"binary 2"),
    ],
    ids=["empty", "cut header", "cut binary", "longer", "changed", "another version"],
)
def test_a_damaged_entry_is_replaced(damage):
    store("key", b"old kernel")
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert store("key", b"rebuilt") == store("key", b"unused") == b"rebuilt"


def test_an_entry_under_another_name_is_not_believed():
    store("a", b"A")
    store("b", b"B")
    one, other = (entry.path for entry in cache.entries())
    one_data, other_data = one.read_bytes(), other.read_bytes()
    one.write_bytes(other_data)
    other.write_bytes(one_data)
    assert (store("a", b"A"), store("b", b"B")) == (b"A", b"B")


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_read_only_or_full_cache_serves_what_it_has_and_warns_once(code, folder, monkeypatch, caplog):
    store("old", b"kept")

    # Permission bits would not stop root.
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with caplog.at_level(logging.WARNING, "falchion"):
        assert [store("old", b"unused"), store("new", b"1"), store("new", b"2")] == [b"kept", b"1", b"2"]
    (warning,) = caplog.messages
    assert os.strerror(code) in warning and "FALCHION_CACHE_DIR" in warning
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_place_of_the_folder_costs_only_a_compile(folder):
    folder.write_text("mine")
    assert store("key", b"built") == b"built"
    assert cache.clear() == [] and folder.read_text() == "mine"


def test_a_failed_build_stores_nothing():
    with pytest.raises(ZeroDivisionError):
        cache.cached_binary(["key"], lambda: 1 / 0)
    assert cache.entries() == []


def test_the_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for time, key in enumerate("abc", start=1):
        store(key, key.encode() * 1000)
        os.utime(cache.entries()[-1].path, (time, time))
    store("a", b"unused")
    store("d", b"d" * 1000)
    assert [store(key, b"!")[:1] for key in "acdb"] == [b"a", b"c", b"d", b"!"]


@pytest.mark.parametrize("remove", ["clear", "evict"])
def test_only_our_own_files_are_removed(remove, folder, monkeypatch):
    store("key", b"kernel")
    (folder / f"{'0' * 64}.falchion.{'0' * 16}.tmp").write_text("left by a killed writer")
    foreign = {folder / name for name in ("notes.txt", "0" * 64, "mine.falchion", "x.tmp")}
    for path in foreign:
        path.write_text("mine")
    if remove == "clear":
        assert len(cache.clear()) == 2
    else:
        monkeypatch.setattr(cache, "MAX_BYTES", 0)
        assert store("other", b"kernel") == b"kernel"
    assert set(folder.iterdir()) == foreign


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_sixteen_processes_share_one_cold_key(folder):
    program = """
import multiprocessing
from falchion.devices.cache import cached_binary
context, binary = multiprocessing.get_context("fork"), bytes(range(256)) * 4096
all_missed = context.Barrier(16)
def build():
    all_missed.wait(120)
    return binary
def work():
    assert all(cached_binary(["key"], build) == binary for _ in range(5))
workers = [context.Process(target=work) for _ in range(16)]
for worker in workers: worker.start()
for worker in workers: worker.join()
assert [worker.exitcode for worker in workers] == [0] * 16
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(list(folder.iterdir())) == 1
    assert store("key", b"unused") == bytes(range(256)) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="the folder is Linux's")
def test_the_default_folder_is_the_users_own(tmp_path, monkeypatch):
    pytest.importorskip("platformdirs")
    monkeypatch.setenv("FALCHION_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store("key", b"kernel")
    assert cache.entries()[0].path.parent == tmp_path / "falchion"
    assert (tmp_path / "falchion").stat().st_mode & 0o077 == 0
