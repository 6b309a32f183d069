"""What `tests/sb3/checkpoints` shows in depth for PPO holds in every algorithm."""

import os
import pickle
import threading

import pytest

from tests.sb3.checkpoints.models import reloaded, set_entry
from tests.sb3.checkpoints.parts import Halving
from tests.sb3.robustness.models import assert_identical, every_algorithm, tiny, weights


@every_algorithm
def test_a_failed_save_leaves_the_previous_file(name, tmp_path):
    model, path = tiny(name), tmp_path / "model.zip"
    model.save(path)
    previous, model.lock = path.read_bytes(), threading.Lock()
    with pytest.raises(TypeError, match="'lock'"):
        model.save(path)
    assert path.read_bytes() == previous


@every_algorithm
def test_a_file_that_is_cut_short_or_holds_code_is_refused(name, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, path = tiny(name), tmp_path / "model.zip"
    model.save(path)
    set_entry(path, "note", pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match="'note'"):
        model.load(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.zip"):
        model.load(path)


@every_algorithm
def test_awkward_names_and_a_lambda_schedule(name, tmp_path):
    model = tiny(name, learning_rate=lambda p: 3e-4 * p)
    (tmp_path / "run").mkdir()
    for path in (str(tmp_path / "run"), tmp_path / "modèle lr=0.01"):
        model.save(path)
        loaded = model.load(path)
        assert_identical(weights(loaded), weights(model))
        assert loaded.lr_schedule(0.3) == 3e-4 * 0.3


@every_algorithm
def test_a_schedule_with_state_and_a_stray_attribute(name):
    model = tiny(name, learning_rate=Halving())
    rate = model.learning_rate.rate
    model.error = [OSError("Saved, but not loaded."), 1]
    with pytest.warns(UserWarning, match="'error'"):
        loaded = reloaded(model)
    assert loaded.error == [None, 1]
    assert loaded.lr_schedule(1) == model.lr_schedule(1) == rate / 2
