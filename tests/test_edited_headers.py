"""No edit under FALCHION_KERNEL_PATH is ignored in silence."""

import logging
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import falchion as fl
from falchion import cli
from falchion.codegen import headers
from falchion.codegen.headers import PACKAGED

RNG = np.random.default_rng(5)
A, B = RNG.integers(-4, 5, (24, 64)).astype(np.float16), RNG.integers(-4, 5, (64, 40)).astype(np.float16)
PRODUCT = A.astype(np.float64) @ B
SIMT, SM90 = (fl.Config(family=family, split_k=1, stream_k=False) for family in ("simt", "sm90"))
with tarfile.open(Path(__file__).parent / "fixtures" / "headers-0.1.0.tar.xz") as archive:
    RELEASED = {x.name[2:]: archive.extractfile(x).read().decode() for x in archive if x.isfile()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "kernels"
    path.mkdir()
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(path))
    fl.reload()
    yield path
    fl.reload()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def edit(folder, name, addition="// Edited.\n"):
    return write(folder / name, (PACKAGED / name).read_text() + addition)


def warnings_of(caplog, device="cpu", config=None):
    """Those of calls at two sizes."""
    caplog.clear()
    for m in (24, 17):
        np.testing.assert_array_equal(fl.matmul(A[:m], B, device=device, config=config), PRODUCT[:m])
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def listing(capsys):
    capsys.readouterr()
    assert cli.main(["kernels"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "fault"),
    [("missing", "does not exist"), ("simt.cuh", "holds no header"), ("empty", "holds no header")],
)
def test_a_path_that_gives_no_header_is_named(folder, device, name, fault, monkeypatch, caplog, capsys):
    write(folder / "simt.cuh", "")
    (folder / "empty").mkdir()
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(folder / name))
    (warning,) = warnings_of(caplog, device)
    assert f"{folder / name}, which {fault}" in warning and warning in listing(capsys)


@pytest.mark.parametrize(
    "name",
    [
        "simt.cuh",
        "kernels/mainloop/simt.cuh",
        "mainloops/SIMT.CUH",
        "mainloop/simt.h",
        "mainloop/sint.cuh",
        "mainloop/simt.cu",
        "mainloop/simt.cuh.txt",
    ],
)
def test_a_misplaced_header_is_given_its_place(folder, name, caplog):
    path = write(folder / name, "// Edited.\n")
    (warning,) = warnings_of(caplog)
    assert str(path) in warning and warning.endswith(str(folder / "mainloop/simt.cuh"))


def test_a_path_that_is_one_folder_too_deep_is_corrected(folder, monkeypatch, caplog):
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(edit(folder, "mainloop/simt.cuh").parent))
    (warning,) = warnings_of(caplog)
    assert warning.endswith(f"FALCHION_KERNEL_PATH should name {folder}")


def test_links_hide_no_edit(folder, caplog):
    write(folder.parent / "elsewhere/sint.cuh", "")
    (folder / "mainloop").symlink_to(folder.parent / "elsewhere")
    (folder / "types.cuh").symlink_to(folder / "moved")
    write(folder / "grid.cuh", (PACKAGED / "grid.cuh").read_text())
    broken, misspelt = warnings_of(caplog)
    assert broken == f"{folder / 'types.cuh'} has no effect: it is a link to a file that does not exist"
    assert misspelt.endswith(str(folder / "mainloop/simt.cuh"))


def test_a_new_header_counts_only_if_one_in_use_includes_it(folder, caplog):
    edit(folder, "mainloop/simt.cuh", '#include "mine/outer.cuh"\n')
    write(folder / "mine/outer.cuh", '#include "mine/inner.h"\n')
    write(folder / "mine/inner.h", "")
    orphan = write(folder / "mine/orphan.cuh", "")
    (warning,) = warnings_of(caplog, "emulator", SIMT)
    assert warning == f"{orphan} has no effect: it replaces no header, and no header includes it"


@pytest.mark.parametrize("text", ["~/kernels", "kernels", "./kernels/", ":kernels//:", "kernels:~/kernels/."])
def test_a_folder_may_be_spelt_as_in_a_shell(folder, text, monkeypatch, caplog):
    path = edit(folder, "mainloop/simt.cuh", "#error the edit is read\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("FALCHION_KERNEL_PATH", text.replace(":", os.pathsep))
    monkeypatch.chdir(folder.parent)
    assert fl.explain(fl.matmul, A, B, device="emulator", config=SIMT).edits == {path: True}
    monkeypatch.chdir(folder)
    with pytest.raises(fl.CompileError, match="the edit is read"):
        fl.matmul(A, B, device="emulator", config=SIMT)
    assert not caplog.text


def test_explain_and_the_log_tell_used_edits_from_unused_ones(folder, device, caplog):
    simt, sm90, mma = (edit(folder, x) for x in ("mainloop/simt.cuh", "mainloop/sm90.cuh", "hw/mma.cuh"))
    config = None if device == "cpu" else SIMT
    expected = {simt: device != "cpu", sm90: False, mma: device == "cuda"}
    explanation = fl.explain(fl.matmul, A, B, device=device, config=config)
    assert explanation.edits == expected
    with caplog.at_level(logging.INFO, "falchion"):
        warnings = warnings_of(caplog, device, config)
    for path, is_used in expected.items():
        assert f"{path} is {'used' if is_used else 'not used'}" in repr(explanation)
        assert sum(f"{path} has no effect" in warning for warning in warnings) == (not is_used)
        assert caplog.text.count(f"uses the edit to {path}") == is_used


def test_an_earlier_folder_hides_an_edit(folder, tmp_path, monkeypatch, caplog):
    edit(folder, "mainloop/simt.cuh", "")
    hidden = edit(tmp_path / "second", "mainloop/simt.cuh")
    monkeypatch.setenv("FALCHION_KERNEL_PATH", f"{folder}{os.pathsep}{tmp_path / 'second'}")
    (warning,) = warnings_of(caplog, "emulator", SIMT)
    assert f"{hidden} has no effect" in warning and f"{folder / 'mainloop/simt.cuh'} comes first" in warning


def test_explain_asks_for_a_reload_after_a_later_edit(folder):
    edit(folder, "mainloop/simt.cuh", "// The first edit.\n")
    fl.matmul(A, B, device="cpu")
    edit(folder, "mainloop/simt.cuh")
    assert "fl.reload()" in repr(fl.explain(fl.matmul, A, B, device="emulator"))
    fl.reload()
    assert "fl.reload()" not in repr(fl.explain(fl.matmul, A, B, device="emulator"))


def test_a_copy_whose_original_has_changed_is_named(folder, tmp_path, monkeypatch, caplog, capsys):
    assert cli.main(["kernels", "copy", str(folder)]) == 0
    simt = edit(folder, "mainloop/simt.cuh")
    edit(folder, "grid.cuh")
    assert "Warning" not in listing(capsys)

    upgraded = shutil.copytree(PACKAGED, tmp_path / "upgraded")
    for name in ("mainloop/simt.cuh", "divide.cuh"):
        edit(upgraded, name, "// New in this release.\n")
    monkeypatch.setattr(headers, "PACKAGED", upgraded)
    edited, unedited = (warning for warning in warnings_of(caplog) if "earlier release" in warning)
    assert edited.startswith(str(simt)) and unedited.endswith(": divide.cuh")
    assert edited in listing(capsys) and listing(capsys).count("Edited: ") == 2

    simt.write_text(simt.read_text() + "// New in this release.\n")
    assert f"{simt} is a copy" not in listing(capsys)


@pytest.mark.parametrize("record", ['{"version": 2}', "[[", "[]", '{"version": 1, "headers": 3}'])
def test_an_unusable_record_is_only_a_warning(folder, record, caplog):
    edit(folder, "grid.cuh", "")
    write(folder / "copied.json", record)
    (warning,) = warnings_of(caplog)
    assert "copied.json is not a usable record" in warning


def test_copies_from_the_first_release_are_known_without_a_record(folder, capsys):
    for name, text in RELEASED.items():
        write(folder / name, text)
    simt = write(folder / "mainloop/simt.cuh", RELEASED["mainloop/simt.cuh"] + "// Edited.\n")
    edit(folder, "mainloop/sm90.cuh")
    lines = listing(capsys).splitlines()
    assert [line for line in lines if "is a copy from" in line and str(simt) in line]
    assert [line for line in lines if "unedited copies" in line and "mainloop/sm80.cuh" in line]
    assert [line.split()[0] for line in lines[1:]] == ["Edited:"] * 2 + ["Warning:"] * 2


@pytest.mark.parametrize("family", ["simt", "sm70", "sm75", "sm80", "sm90"])
@pytest.mark.parametrize("half", [0, 1])
def test_headers_of_the_first_release_run_beside_the_current_ones(folder, kernel_device, family, half):
    """The halves part each mainloop from the header that it is paired with."""
    mainloops = {f"mainloop/{name}.cuh" for name in ("simt", "sm80", "sm90")}
    others = [name for name in sorted(RELEASED) if not name.startswith("mainloop/")]
    chosen = {*others[::2], *mainloops}
    for name in chosen if half else RELEASED.keys() - chosen:
        write(folder / name, RELEASED[name])
    config = fl.Config(family=family, split_k=2)
    a, b = np.tile(A, 4), np.tile(B, (4, 1))
    d = fl.matmul(a, b, out_dtype="f32", device=kernel_device, config=config)
    np.testing.assert_array_equal(d, 4 * PRODUCT)


@pytest.mark.parametrize("family", ["simt", "sm70", "sm75", "sm80", "sm90"])
def test_multiply_reaches_bound_values(folder, kernel_device, family, monkeypatch):
    anchor = "bool accumulate) {\n" if family == "sm90" else "const P& p = {}) {\n"
    statement = "*p.bound.seen.data = p.bound.value;"
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    name = f"mainloop/{family}.cuh"
    write(folder / name, (PACKAGED / name).read_text().replace(anchor, f"{anchor}{statement}\n"))
    plan = fl.Gemm(element=np.float16, kernel_cc=70 if family == "simt" else int(family[2:]))
    plan.opclass = "simt" if family == "simt" else "tensor_op"
    plan.bind(seen=fl.State((), "int64"), value=41)
    np.testing.assert_array_equal(plan.run(A, B).D, PRODUCT)
    assert plan.bound["seen"] == 41


def test_a_direct_convolution_runs_on_the_first_releases_headers(folder, kernel_device):
    for name, text in RELEASED.items():
        write(folder / name, text)
    x, w = A.reshape(1, 4, 6, 64), B[:, 0].reshape(64, 1, 1, 1)
    y = fl.conv2d(x, w, groups=64, config=fl.Config(family="direct"), device=kernel_device)
    np.testing.assert_array_equal(y, x * w.reshape(64))
