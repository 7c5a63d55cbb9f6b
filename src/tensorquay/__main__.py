"""``python -m tensorquay``."""

from tensorquay.cli import main

main()
