"""The Python examples in the README and the docs run."""

import os
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")),
]


def on_this_machine(code):
    """Put the last GPU, or else the CPU, in the place of each that is missing."""
    last = torch.cuda.device_count() - 1
    name = lambda match: f'"cuda:{min(int(match[1]), last)}"' if last >= 0 else '"cpu"'  # noqa: E731
    return re.sub(r'"cuda:(\d)"', name, code)


@pytest.mark.real_devices
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    namespace = {}
    for block in blocks:
        exec(compile(on_this_machine(block), str(page), "exec"), namespace)


@pytest.mark.real_devices
@pytest.mark.skipif("BRANCHPAR_PRETRAINED" not in os.environ, reason="it downloads two models")
def test_the_pretrained_towers_train():
    text, namespace = (ROOT / "docs/real-models.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```py\n(.*?)```", text, re.DOTALL)[1], namespace)
    assert namespace["losses"][-1] < namespace["losses"][0] / 2


@pytest.mark.real_devices
@pytest.mark.accelerators(2)
def test_the_readmes_printout_is_what_its_code_prints(capsys):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    code, printout = re.findall(r"```(?:python|text)\n(.*?)```", text, re.DOTALL)[:2]
    exec(code, {})
    assert capsys.readouterr().out == printout
