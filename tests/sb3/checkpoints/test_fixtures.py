"""Files that earlier releases saved still open whole."""

import json

import numpy as np
import pytest

import pg_plugins
from pg_plugins.sb3.checkpoints.archive import FORMAT_VERSION
from tests.sb3.checkpoints.make_fixtures import CASES, FIXTURES, summary
from tests.sb3.robustness.models import ROLLOUT, assert_finite


def test_every_algorithm_has_a_file():
    assert {name for name, *_ in CASES.values()} == set(pg_plugins.__all__)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("key", CASES)
def test_a_stored_file_predicts_and_trains_on(key, version):
    path = FIXTURES / f"format-{version}" / f"{key}.zip"
    expected = json.loads(path.with_suffix(".json").read_text())
    name, make_env, _ = CASES[key]
    model = getattr(pg_plugins, name).load(path, make_env(), device="cpu")
    for entry, numbers in summary(model).items():
        np.testing.assert_allclose(numbers, expected[entry], rtol=1e-5, atol=1e-6, err_msg=entry)

    trained = summary(model.learn(ROLLOUT, reset_num_timesteps=False))
    assert_finite(model)
    assert np.all(np.greater(trained["progress"], expected["progress"]))
    assert trained["optimizer"] != pytest.approx(expected["optimizer"])
