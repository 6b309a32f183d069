from tests.cli.conftest import cli as cli
from tests.cli.conftest import no_curve as no_curve
from tests.cli.conftest import presets as presets
