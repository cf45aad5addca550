"""``python -m branchpar``: check this machine, and show what branchpar gains on it."""

import argparse
import sys

from .report.selfcheck import run

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m branchpar", description=__doc__).parse_args()
    sys.exit(0 if run() else 1)
