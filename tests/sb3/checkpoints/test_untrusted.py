"""By default, nothing in a file runs. Each file here would at worst create a marker file."""

import io
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3.common.utils import FloatSchedule
from tensordict.nn import TensorDictModule

from pg_plugins.sb3.checkpoints import archive
from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import PPO, STOCK, reloaded, rewrite, set_entry, tiny


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class Marking:
    def __setstate__(self, state):
        mark()


def mark(*args, **kwargs):
    Path("marker").touch()
    return 0.1


def in_a_module(value):
    module = torch.nn.Identity()
    module.value = value
    return module


def saved_by_torch(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "marker"


def marking():
    instance = Marking()
    instance.state = 1
    return instance


PAYLOADS = {
    "library call": Call(os.mkdir, "marker"),
    "exec": Call(exec, "open('marker', 'w').close()"),
    "own function": Call(mark),
    "pickled code": Call(lambda: open("marker", "w").close()),
    "method": Call(Path("marker").touch),
    "setstate": marking(),
    "nested pickle": Call(pickle.loads, pickle.dumps(Call(mark))),
    "nested storage": Call(torch.storage._load_from_bytes, pickle.dumps(Call(mark), 2)),
    "object array": np.array([Call(mark)]),
    "module attribute": in_a_module(Call(mark)),
}


@pytest.mark.parametrize("name", PAYLOADS)
def test_code_runs_only_with_trust(path, marker, name):
    set_entry(path, "note", cloudpickle.dumps({"deep": [PAYLOADS[name]]}))
    with pytest.raises(ValueError, match=r"model\.zip.*'note'.*custom_objects.*trust=True"):
        PPO.load(path)
    assert PPO.load(path, custom_objects={"note": 1}).note == 1
    tiny().set_parameters(path)
    assert not marker.exists()
    try:
        PPO.load(path, trust=True)
    except ValueError:
        assert name == "nested storage"  # It has run by the time torch finds it to be no tensor.
    assert marker.exists()


@pytest.mark.parametrize("name", PAYLOADS)
def test_code_in_an_attribute_that_was_saved_is_left_out(model, marker, name):
    model.note = {"deep": [PAYLOADS[name]], "kept": 1}
    with pytest.warns(UserWarning, match=r"'note'.*custom_objects.*trust=True"):
        assert reloaded(model).note["kept"] == 1
    assert not marker.exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("policy_class", mark),
        ("rollout_buffer_class", mark),
        ("policy_kwargs", {"activation_fn": mark}),
        ("policy_kwargs", {"activation_fn": partial(os.mkdir, "marker")}),
        ("policy_kwargs", {"features_extractor_class": mark}),
        ("policy_kwargs", {"optimizer_class": Marking}),
        ("loss_kwargs", {"layer_class": mark}),
        ("_setup_model", mark),
        ("__class__", parts.Policy),
    ],
)
def test_the_file_cannot_pick_what_loading_calls(path, marker, key, value):
    set_entry(path, key, cloudpickle.dumps(value))
    with pytest.raises(ValueError, match=rf"'{key}'.*trust=True"):
        PPO.load(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    "schedule", [mark, FloatSchedule(mark), partial(mark), Call(mark), lambda p: mark()]
)
def test_a_schedule_is_never_a_function_that_the_file_picks(model, path, marker, schedule):
    set_entry(path, "learning_rate", cloudpickle.dumps(schedule))
    with pytest.raises(RuntimeError, match="'learning_rate'"):
        PPO.load(path, env=model.env).learn(8)
    assert not marker.exists()


@pytest.mark.parametrize("function", [os.mkdir, partial(mark, 1), archive.pack, lambda x: mark()])
def test_only_the_programs_own_functions_are_handed_on(path, marker, function):
    set_entry(path, "hook", cloudpickle.dumps(function))
    set_entry(path, "note", cloudpickle.dumps({"function": function}))
    loaded = PPO.load(path)
    for stand_in in (loaded.hook, loaded.note["function"]):
        with pytest.raises(RuntimeError, match="not loaded"):
            stand_in("marker")
    assert not marker.exists()


def test_saving_again_does_not_pass_the_code_on(path, marker):
    set_entry(path, "learning_rate", cloudpickle.dumps(Call(mark)))
    with pytest.warns(UserWarning, match="Could not deserialize"):
        reloaded(PPO.load(path), STOCK[PPO])
    assert not marker.exists()


def test_the_body_of_a_pickled_class_is_ignored(path, marker):
    class Local(parts.Extractor):
        trap = Call(mark)

    with pytest.warns(UserWarning, match="no other program can import"):
        tiny(policy_kwargs={"features_extractor_class": Local}).save(path)
    assert type(PPO.load(path).policy.features_extractor) is Local
    assert not marker.exists()


def test_the_file_imports_nothing(path, marker, monkeypatch):
    Path("planted.py").write_text("open('marker', 'w').close()\nclass Thing: pass")
    monkeypatch.syspath_prepend(path.parent)
    set_entry(path, "note_class", b"cplanted\nThing\n.")
    with pytest.raises(ValueError, match=r"needs planted\.Thing, which this program has not"):
        PPO.load(path)
    set_entry(path, "note_class", None)
    set_entry(path, "env", "planted:Pendulum-v1")
    with pytest.raises(ValueError, match="'env' would make an environment"):
        PPO.load(path)
    assert "planted" not in sys.modules
    assert not marker.exists()


def test_a_torchrl_module_calls_only_forward(model):
    model.note = TensorDictModule(torch.nn.Identity(), ["a"], ["b"], method="register_buffer")
    with pytest.warns(UserWarning, match="'note' chooses the method"):
        assert not hasattr(reloaded(model), "note")
    model.policy_kwargs["actor"] = model.note
    with (
        pytest.warns(UserWarning, match="'policy_kwargs' chooses the method"),
        pytest.raises(ValueError, match="'policy_kwargs' chooses the method"),
    ):
        reloaded(model)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("member", ["policy.pth", "policy.optimizer.pth", "pytorch_variables.pth"])
def test_weights_hold_only_tensors(model, path, marker, member, zipped):
    rewrite(
        path, {member: saved_by_torch({"a": Call(mark)}, _use_new_zipfile_serialization=zipped)}
    )
    for read in (PPO.load, model.set_parameters):
        with pytest.raises(ValueError, match=rf"model\.zip.*{member}") as error:
            read(path)
        assert "custom_objects" not in str(error.value)  # It would not help here.
    assert not marker.exists()


@pytest.mark.parametrize("member", ["policy.value_net.pth", "pytorch_variables.pth"])
def test_weights_reach_only_what_the_model_saves(path, member):
    rewrite(path, {member: saved_by_torch({"policy.log_std": torch.ones(1)})})
    with pytest.raises(ValueError, match="which this model lacks"):
        PPO.load(path)


def test_logs_go_only_where_the_user_expects(path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for kept in ("logs", str(elsewhere)):
        set_entry(path, "tensorboard_log", kept)
        assert PPO.load(path).tensorboard_log == kept
    for dropped in (str(elsewhere / "new"), "memory://logs"):
        set_entry(path, "tensorboard_log", dropped)
        with pytest.warns(UserWarning, match="tensorboard_log"):
            assert PPO.load(path).tensorboard_log is None
        assert PPO.load(path, tensorboard_log=dropped).tensorboard_log == dropped


def test_even_trust_does_not_skip_an_unreadable_entry(path):
    set_entry(path, "policy_kwargs", b"cbuiltins\nabsent\n.")
    with pytest.raises(ValueError, match="'policy_kwargs' is unreadable"):
        PPO.load(path, trust=True)
