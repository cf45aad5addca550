"""Read from a function's bytecode the names that it uses, its imports, and a checksum."""

import dis
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, ModuleType

from ...core.state.bytecode import nested_codes
from .uses import is_basic


@lru_cache(maxsize=1024)
def read_code(code: CodeType) -> tuple[list[str], list[str], int]:
    """Return the names and strings in some code, the globals that it reads, and a checksum."""
    names, global_names, checksum = list[str](), list[str](), 0
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            inner_names, inner_globals, argument = read_code(argument)
            names, global_names = names + inner_names, global_names + inner_globals
        elif instruction.opname == "LOAD_GLOBAL":
            global_names.append(argument)
        elif isinstance(argument, frozenset):  # Its order differs between processes.
            argument = sorted(map(repr, argument))
        elif isinstance(argument, str) and instruction.opcode in (*dis.hasname, *dis.hasconst):
            names.append(argument)
        checksum = zlib.crc32(f"{instruction.opname} {argument!r}".encode(), checksum)
    return names, global_names, checksum


def imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """Yield the modules of the user's program that a function imports as it runs."""
    package = function.__globals__.get("__package__")
    for relative_name in _imports_in(function.__code__):
        with suppress(ImportError, ValueError):  # It may be optional.
            name = resolve_name(relative_name, package)
            top = find_spec(name.partition(".")[0])
            if top and "-packages" not in str(top.origin) and not is_basic(name):
                yield import_module(name)


@lru_cache(maxsize=1024)
def _imports_in(code: CodeType) -> list[str]:
    """Return the names of the modules that some code imports, with their leading dots."""
    codes = map(dis.get_instructions, nested_codes(code))
    steps = [step for part in codes for step in part if step.opname != "EXTENDED_ARG"]
    pairs = zip(steps, steps[2:], strict=False)
    return ["." * level.argval + to.argval for level, to in pairs if to.opname == "IMPORT_NAME"]
