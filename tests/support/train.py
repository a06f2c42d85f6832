"""A user's script: train.py FOLDER [ARGUMENTS_AS_JSON]. Each rank leaves its record in the folder."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])  # Not every launcher passes on PYTHONPATH.
    from tests.support.model import fit

    fit(json.loads(sys.argv[2]) if sys.argv[2:] else None, sys.argv[1])
