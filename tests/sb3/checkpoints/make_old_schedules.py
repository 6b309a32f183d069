"""Adds schedules to `fixtures/schedules.json`, as this Python and this cloudpickle write them.

Run it as a script. It needs nothing but cloudpickle, so that it works with old Pythons too.
"""

import base64
import json
import sys
from pathlib import Path

import cloudpickle

FILE = Path(__file__).parent / "fixtures" / "schedules.json"


def schedules(rate):
    """Two constants, four lines, and two functions that only look like them."""
    return [
        *(lambda p: rate, lambda p: 0.25),
        *(lambda p: p * rate, lambda p: rate * p, lambda p: p * 0.25, lambda p: 0.25 * p),
        *(lambda p: p + rate, lambda p: p * p),
    ]


if __name__ == "__main__":
    stored = json.loads(FILE.read_text()) if FILE.exists() else {}
    name = f"python{sys.version_info[0]}.{sys.version_info[1]}-cloudpickle{cloudpickle.__version__}"
    stored[name] = [base64.b64encode(cloudpickle.dumps(f)).decode() for f in schedules(0.25)]
    FILE.write_text(json.dumps(stored, indent=1) + "\n")
