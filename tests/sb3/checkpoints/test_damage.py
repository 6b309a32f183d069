"""Damaged, absurd and too new files get an error that names them."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

from pg_plugins.sb3.checkpoints import archive, parsing
from tests.sb3.checkpoints.models import PPO, assert_same, members, predictions, rewrite, set_entry


def assert_refused(path, reason=""):
    with pytest.raises(ValueError, match=rf"Cannot load .*model\.zip: .*{reason}"):
        PPO.load(path)


def test_the_format_version(model, path):
    assert members(path)["_pg_plugins_format"] == b"1"
    rewrite(path, {"_pg_plugins_format": "2", "data": "in some new form"})
    assert_refused(path, "format version 2.*up to 1: upgrade pg_plugins")
    for read in (model.set_parameters, lambda path: PPO.load(path, trust=True)):
        with pytest.raises(ValueError, match="format version 2"):
            read(path)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.7, 0.9, 0.9999])
def test_a_truncated_file(model, path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    assert_refused(path, "cut short")
    with pytest.raises(ValueError, match="cut short"):
        model.set_parameters(path, exact_match=False)


def test_a_flipped_bit_is_refused_or_harmless(model, path):
    content, refusals = path.read_bytes(), []
    for position in np.random.default_rng(0).integers(len(content), size=100):
        damaged = bytearray(content)
        damaged[position] ^= 4
        path.write_bytes(damaged)
        try:
            assert_same(predictions(PPO.load(path)), predictions(model))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 80
    assert all("model.zip" in message for message in refusals)


@pytest.mark.parametrize("member", ["data", "policy.pth", "policy.optimizer.pth"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"PK\x03\x04 and no more"])
def test_a_missing_or_garbled_member(path, member, content):
    rewrite(path, {member: content})
    assert_refused(path, member)


def test_a_missing_entry(path):
    data = json.loads(members(path)["data"])
    del data["action_space"]
    rewrite(path, {"data": json.dumps(data)})
    assert_refused(path, "'action_space' is missing")


def test_weights_that_do_not_fit_the_settings(path):
    set_entry(path, "policy_kwargs", {"net_arch": [5]})
    assert_refused(path, "size mismatch")


def test_a_file_that_was_unzipped_and_zipped_again(model, path):
    contents = members(path)
    moved = {f"model/{name}": content for name, content in contents.items()}
    junk = {"model/": b"", "model/.DS_Store": b"", "__MACOSX/model/._policy.pth": b""}
    rewrite(path, dict.fromkeys(contents) | moved | junk, zipfile.ZIP_DEFLATED)
    assert_same(predictions(PPO.load(path)), predictions(model))
    rewrite(path, {"other/data": contents["data"]})
    assert_refused(path, "several models")


def test_an_archive_that_unpacks_to_too_much(path):
    rewrite(path, {"padding": bytes(65 << 20)}, zipfile.ZIP_DEFLATED)
    assert_refused(path, r"unpacks to \d+ bytes, over the limit")


def test_too_many_members(path):
    rewrite(path, {str(number): b"" for number in range(archive.MAX_MEMBERS)})
    assert_refused(path, "members, over the limit")


def test_a_compression_that_cannot_be_bounded(path):
    rewrite(path, {}, zipfile.ZIP_BZIP2)
    assert_refused(path, "neither stored nor deflated")


def test_too_much_json(path):
    set_entry(path, "note", [0] * archive.MAX_JSON_VALUES)
    assert_refused(path, "over the limit")


def test_json_nested_too_deeply(path):
    rewrite(path, {"data": "[" * 500_000})
    assert_refused(path, "'data'")


def test_a_pickle_nested_too_deeply(path):
    set_entry(path, "note", b"N" + b"\x85" * (parsing.MAX_DEPTH + 1) + b".")
    assert_refused(path, "'note'.*nested deeper")


def test_a_small_pickle_of_a_vast_value(path):
    value = ()
    for _ in range(60):
        value = (value, value)
    set_entry(path, "note", pickle.dumps(value))
    assert_refused(path, "'note'.*over the limit")


def test_a_pickle_that_contains_itself(path):
    value = []
    value.append(value)
    set_entry(path, "note", pickle.dumps(value))
    assert_refused(path, "'note' contains itself")


def test_a_small_file_of_a_vast_tensor(path):
    vast, buffer = torch.zeros(1).expand(10**6, 10**6), io.BytesIO()
    original = path.read_bytes()
    set_entry(path, "note", pickle.dumps(vast))
    assert_refused(path, "larger than its data")
    path.write_bytes(original)
    torch.save({"log_std": vast}, buffer)
    rewrite(path, {"policy.pth": buffer.getvalue()})
    assert_refused(path, "larger than its data")


@pytest.mark.parametrize(("stated", "held"), [(7, 6), (6, 5), (6, 7)])
def test_a_tensors_memory_of_the_wrong_size(path, stated, held):
    load, (content,) = torch.zeros(6)._typed_storage().__reduce__()
    damaged = content[:-32] + stated.to_bytes(8, "little") + bytes(4 * held)

    class Memory:
        def __reduce__(self):
            return load, (damaged,)

    set_entry(path, "note", pickle.dumps(Memory()))
    assert_refused(path, "differs in size from its data")


@pytest.mark.parametrize("net_arch", [[10_000, 10_000], [10**7, 10**7], [10**15]])
def test_a_small_file_of_a_vast_network(path, net_arch):
    set_entry(path, "policy_kwargs", {"net_arch": net_arch})
    assert_refused(path)


def test_a_small_file_of_a_vast_buffer(path):
    set_entry(path, "n_steps", 10**15)
    assert_refused(path, "MemoryError")
