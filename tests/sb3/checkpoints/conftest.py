import pytest

from tests.sb3.checkpoints.models import tiny


@pytest.fixture
def model():
    return tiny()


@pytest.fixture
def path(model, tmp_path):
    """Where `model` is saved."""
    model.save(tmp_path / "model.zip")
    return tmp_path / "model.zip"
