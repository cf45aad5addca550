"""What importing branchpar adds to importing torch. Run `python -m profiles.startup`."""

import os
import statistics
import subprocess
import sys

import torch

from .harness import Bar, machine, print_bars

CODE = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import branchpar
print(middle - start, time.perf_counter() - middle)
"""


def main():
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = sys.executable, "-c", CODE
    runs = [subprocess.check_output(command, env=variables).split() for _ in range(6)]
    # The first run compiles the modules, as an installation does.
    torchs, ours = (statistics.median(map(float, own)) for own in zip(*runs[1:], strict=True))
    print(f"# Importing\n\n`python -m profiles.startup` on {machine(torch.device('cpu'))}.\n")
    print(f"The median of five processes. `import torch` takes {torchs:.2f} s.\n")
    print_bars([Bar("`import branchpar` after it", ours, 0.2, True, " s")])


if __name__ == "__main__":
    main()
