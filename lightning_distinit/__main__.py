"""Runs the ``distinit`` command."""

import sys

from lightning_distinit.cli import main

sys.exit(main())
