"""What is installed, what importing it costs, and the signatures that programs rely on."""

import doctest
import enum
import inspect
import re
import shutil
import sys
from operator import attrgetter

import pytest

import branchpar
from tests.commands import ROOT, run

pytestmark = pytest.mark.real_devices


PARTS = ("BranchProfile", "BranchSummary", "DeviceSummary", "Edge", "Span", "Summary", "Verdict")


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return str(inspect.Signature(bare))


def public_lines():
    for name in branchpar.__all__:
        value = getattr(branchpar, name)
        is_result = name in ("History", "PlacementReport", "ProfileReport", "Solution", "Status")
        is_result |= name in (*PARTS, "Parallelized")
        yield name if is_result or name == "FallbackWarning" else name + signature_of(value)
        owners = [own for own in getattr(value, "__mro__", ()) if "branchpar" in own.__module__]
        members = {n: own for owner in reversed(owners) for n, own in vars(owner).items()}
        members |= getattr(value, "__members__", {})
        members |= dict.fromkeys(getattr(value, "__dataclass_fields__", ()))
        for member, own in sorted(members.items()):
            if not member.startswith("_"):
                more = signature_of(own) if inspect.isfunction(own) else ""
                yield f"    {member}{f' = {own.value}' if isinstance(own, enum.Enum) else more}"


def test_the_public_names_and_signatures():
    """A release may add to this file. Whatever is in it has to keep working."""
    assert list(public_lines()) == (ROOT / "tests/data/api.txt").read_text().splitlines()


def test_the_reference_has_every_name_and_the_true_signatures():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in branchpar.__all__ if not re.search(rf"\b{name}\b", page)] == []
    for block in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        for line in block.replace("\n    ", " ").splitlines():
            name = line.partition("(")[0]
            assert line == name + signature_of(attrgetter(name)(branchpar))


def test_the_examples_in_public_docstrings():
    """Pytest passes over them, since these objects give ``branchpar`` as their module."""
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for name in branchpar.__all__:
        value = getattr(branchpar, name)
        for module in [m for path, m in sys.modules.items() if path.startswith("branchpar.")]:
            if vars(module).get(name) is value and f" {name}" in defined_in(module):
                for test in finder.find(value, module=False, globs=dict(vars(module))):
                    runner.run(test)
    assert runner.failures == 0 and runner.tries > 20


def defined_in(module):
    return re.findall(r"^(?:class|def)( \w+)", inspect.getsource(module), re.MULTILINE)


def test_importing_it_loads_little_and_does_not_start_cuda():
    code = (
        "import sys, torch; before = set(sys.modules); import branchpar; "
        "print(torch.cuda.is_initialized(), *set(sys.modules) - before)"
    )
    is_started, *loaded = run(sys.executable, "-c", code).split()
    outside = {name.split(".")[0] for name in loaded} - {"branchpar", *sys.stdlib_module_names}
    assert (is_started, outside) == ("False", set())


def test_an_eager_call_loads_nothing_of_replay():
    code = (
        "import sys, torch; from branchpar import ParallelBranches; "
        "model = ParallelBranches([torch.nn.Linear(2, 2) for _ in range(4)], 'auto', merge='sum'); "
        "[model(torch.ones(1, 2)).sum().backward() for _ in range(3)]; "
        "print(model, *(name for name, own in sys.modules.items() if '__file__' in dir(own)))"
    )
    loaded = re.findall(r"\bbranchpar\.(\w+)", run(sys.executable, "-c", code))
    assert set(loaded) == {"branches", "core"}


def test_an_eager_call_in_line_loads_neither_tracer_nor_walker_nor_reports():
    code = (
        "import sys, torch; from branchpar import ParallelBranches; "
        "model = ParallelBranches([torch.nn.Linear(2, 2) for _ in range(2)], 'cpu', merge='sum'); "
        "[model(torch.ones(1, 2)).sum().backward() for _ in range(3)]; "
        "print(*(name for name, own in sys.modules.items() if '__file__' in dir(own)))"
    )
    loaded = set(re.findall(r"\bbranchpar\.[\w.]*?(\w+)\s", run(sys.executable, "-c", code) + " "))
    unneeded = {"tracer", "walker", "explain", "summary", "reasons", "reordering", "side_streams"}
    assert "executor" in loaded and not loaded & unneeded


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(source, tmp_path):
    if source == "git" and not shutil.which("git"):
        pytest.skip("it needs git")
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "branchpar", checkout / "branchpar")
    for name in ("setup.py", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, checkout)
    pip = sys.executable, "-m", "pip", "--quiet"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    if source == "wheel":
        run(*pip, "wheel", *offline, checkout, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            run("git", *command, cwd=checkout)
        package = f"git+{checkout.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, package, cwd=tmp_path)
    shutil.rmtree(checkout)
    files = [
        {p.relative_to(own): p.read_bytes() for p in own.glob("branchpar/**/*.py")}
        for own in (site, ROOT)
    ]
    assert files[0] == files[1] and (site / "branchpar/py.typed").exists()
    if source == "wheel":  # The other install has the same bytes.
        printed = run(sys.executable, "-m", "branchpar", cwd=tmp_path, PYTHONPATH=str(site))
        assert "8 branches on" in printed
        assert "Critical path" in printed.partition("All results match the plain loop.\n")[2]
