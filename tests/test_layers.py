"""Imports point down the layers of docs/architecture.md, and form no cycle."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.real_devices

# From the top.
LAYERS = [
    {"__init__", "__main__"},
    {"report"},
    {"train"},
    {"solve"},
    {"replay"},
    {"codegen"},
    {"branches"},
    {"core"},
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in (ROOT / "branchpar").rglob("*.py")
}


def imports_of(module):
    """Also those inside functions, and those that only a type checker sees."""
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from {base, *(f"{base}.{name.name}" for name in node.names)} & SOURCES.keys()


def depth_of(module):
    (depth,) = (depth for depth, names in enumerate(LAYERS) if module.split(".")[1] in names)
    return depth


def test_imports_point_down():
    pairs = [(module, other) for module in SOURCES for other in imports_of(module)]
    assert len(pairs) > len(SOURCES)
    assert [pair for pair in pairs if depth_of(pair[1]) < depth_of(pair[0])] == []


def test_reports_read_no_private_attribute_of_another_object():
    reports = [tree for module, tree in SOURCES.items() if module.startswith("branchpar.report.")]
    reads = [node for tree in reports for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    private = [ast.unparse(node) for node in reads if re.fullmatch(r"_[^_].*", node.attr)]
    assert private and [text for text in private if not re.fullmatch(r"self\.\w+", text)] == []


def test_imports_form_no_cycle():
    order = TopologicalSorter({module: set(imports_of(module)) for module in SOURCES})
    assert set(order.static_order()) == SOURCES.keys()


def test_no_folder_is_too_long_to_read():
    folders = Counter(module.rpartition(".")[0] for module in SOURCES)
    assert folders["branchpar"] == 2 and max(folders.values()) <= 20


def test_no_two_classes_have_one_name():
    nodes = (node for tree in SOURCES.values() for node in tree.body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
