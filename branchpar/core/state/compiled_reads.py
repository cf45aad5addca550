"""Find the Python state that ``torch.compile``d code depends on, though it no longer reads it.

The functions that Dynamo has inlined never run. But it guards all that they read, and its guards
name each value, as ``L['self'].config.beta`` for a local variable and ``G['SCALE']`` for a global.
"""

import re
from contextlib import suppress
from types import CodeType, FrameType
from typing import NamedTuple

from .. import internals

_COMMENT = re.compile(r"  # .*|, accessed_by=.*")
_NAME = re.compile(r"[.']([^\W\d]\w*)")
_GLOBAL = re.compile(r"\bG\['(\w+)'\]((?:\.\w+)*)")
_FUNCTION = re.compile(r"source=(.*)\.__(?:code|closure|defaults|kwdefaults)__$", re.MULTILINE)


class CompiledReads(NamedTuple):
    """What one piece of compiled code depends on.

    Attributes:
        names: The attributes, variables and keys, of whichever object.
        functions: The code of the functions whose closures and defaults count.
        stand_in: Code that reads the same global variables, and the same attributes of those.
    """

    names: set[str]
    functions: set[CodeType]
    stand_in: CodeType


def calls_compiled_graph(code: CodeType) -> bool:
    return any(name.startswith("__compiled_fn") for name in code.co_names)


def reads_of_compiled(frame: FrameType) -> CompiledReads | None:
    """Return what a starting frame of Dynamo's depends on, or None if torch does not tell."""
    code = frame.f_code
    if (guards := internals.guards_of_compiled(code)) is None:
        return None
    text, helpers = _COMMENT.sub("", guards[0]), guards[1]
    # What the inlined functions only assign to is named in the code that Dynamo has written.
    names = {*_NAME.findall(text), *code.co_names, *(c for c in code.co_consts if type(c) is str)}

    functions = {internals.compiled_codes()[id(code)]}
    scope = helpers | {"L": dict(frame.f_locals), "G": frame.f_globals}
    try:
        for source in set(_FUNCTION.findall(text)):
            function = eval(source, scope)  # The guards have just evaluated the same.
            with suppress(AttributeError):
                functions.add(function.__code__)
    except (NameError, SyntaxError, LookupError, AttributeError, TypeError):
        return None

    reads = ", ".join({variable + path for variable, path in _GLOBAL.findall(text)})
    module = compile(f"lambda: [{reads}]", code.co_filename, "eval")
    stand_in = next(part for part in module.co_consts if isinstance(part, CodeType))
    return CompiledReads(names, functions, stand_in.replace(co_firstlineno=code.co_firstlineno))
