from tests.cli.conftest import cli as cli
from tests.cli.conftest import presets as presets
