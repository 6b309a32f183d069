"""A save never harms the previous file, and `load` finds whatever `save` wrote."""

import errno
import io
import os
import stat
import threading
from pathlib import Path

import pytest

from tests.sb3.checkpoints.models import PPO, assert_same, predictions, python, tiny

# Stops at one step of a save, and waits there to be killed.
SAVER = """
import io, os, pathlib, signal, sys
from tests.sb3.checkpoints.models import tiny

def stall(*args, **kwargs):
    os.write(writer, b"!")
    signal.pause()

def half_written(descriptor):
    os.ftruncate(descriptor, 100)
    stall()

model = tiny(gamma=0.5)
model.save(io.BytesIO())
for path, (owner, name, step) in zip(sys.argv[1:], [
    (type(model), "get_parameters", stall),
    (os, "fsync", half_written),
    (pathlib.Path, "replace", stall),
    (pathlib.Path, "unlink", stall),
]):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        setattr(owner, name, step)
        model.save(path)
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
    os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_a_killed_save_leaves_the_old_file_or_the_new_one(model, tmp_path):
    paths = [tmp_path / f"{step}.zip" for step in ("packing", "writing", "written", "renamed")]
    for path in paths:
        model.save(path)
    with python(SAVER, *paths) as saver:
        assert saver.stdout.read().split() == ["-9"] * 4
    assert [PPO.load(path).gamma for path in paths] == [0.99, 0.99, 0.99, 0.5]


@pytest.mark.parametrize("step", ["write", "fsync", "replace"])
def test_a_full_disk_leaves_the_old_file_and_no_litter(model, path, monkeypatch, step):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Cramped(io.FileIO):
        def write(self, data):
            super().write(data[:100])
            full()

    before = path.read_bytes()
    model.gamma = 0.5
    with monkeypatch.context() as patch:
        if step == "write":
            patch.setattr(Path, "open", lambda self, mode: Cramped(self, mode))
        else:
            patch.setattr(os, step, full)
        with pytest.raises(OSError, match="No space left"):
            model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_unpicklable_attribute_is_named_and_nothing_is_written(model, path):
    before, buffer = path.read_bytes(), io.BytesIO()
    model.lock = threading.Lock()
    for target in (path, buffer):
        with pytest.raises(TypeError, match=r"'lock'.*exclude=\['lock'\]"):
            model.save(target)
    assert (path.read_bytes(), buffer.getvalue()) == (before, b"")
    assert list(path.parent.iterdir()) == [path]
    model.save(path, exclude=["lock"])
    assert not hasattr(PPO.load(path), "lock")


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("ppo", "ppo.zip"),
        ("ppo.zip", "ppo.zip"),
        ("lr_0.001", "lr_0.001"),
        ("modèle é 模型", "modèle é 模型.zip"),
        ("new/folders/ppo", "new/folders/ppo.zip"),
        ("x" * 251, "x" * 251 + ".zip"),
    ],
    ids=lambda name: name[:16],
)
def test_load_takes_whatever_save_took(model, tmp_path, kind, name, written):
    model.save(kind(tmp_path / name))
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [tmp_path / written]
    assert_same(predictions(PPO.load(kind(tmp_path / name))), predictions(model))


def test_a_folder_or_older_file_of_the_same_name_is_passed_over(model, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("notes")
    for name in ("folder", "file"):
        model.save(tmp_path / name)
        assert PPO.load(tmp_path / name).n_steps == 8
    (tmp_path / "v1.5").mkdir()
    with pytest.warns(UserWarning, match="v1.5_2"):
        model.save(tmp_path / "v1.5")
    assert PPO.load(tmp_path / "v1.5").n_steps == 8


def test_a_dotted_name_finds_its_zip(model, tmp_path):
    model.save(tmp_path / "lr_0.001.zip")
    assert PPO.load(tmp_path / "lr_0.001").n_steps == 8


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.zip"):
        PPO.load(tmp_path / "absent")


def test_open_files_are_used_and_left_open(model, tmp_path):
    with (tmp_path / "model").open("wb") as file:
        model.save(file)
        assert not file.closed
    with (tmp_path / "model").open("rb") as file:
        assert_same(predictions(PPO.load(file)), predictions(model))
        assert not file.closed


def test_a_link_and_the_permissions_survive(path):
    link = path.with_name("latest.zip")
    link.symlink_to(path)
    path.chmod(0o600)
    tiny(gamma=0.5).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert PPO.load(path).gamma == 0.5


def test_a_read_only_file_is_not_replaced(model, path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *args: False)  # Root may write anything.
    with pytest.raises(PermissionError, match=r"model\.zip"):
        model.save(path)


def test_saving_leaves_the_model_as_it_was():
    model = tiny(learning_rate=lambda p: 1e-3 * p * p).learn(8)
    before = dict(vars(model))
    model.save(io.BytesIO())
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[key] is value for key, value in before.items())
