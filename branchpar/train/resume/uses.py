"""Tell from a function's source how much it can read of the objects that it names."""

import ast
import enum
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from ...core.state.bytecode import nested_codes

_REFLECTION = {
    *("getattr", "hasattr", "vars", "attrgetter", "methodcaller", "getmembers", "eval"),
    *("format", "format_map", "__dict__", "__getattribute__"),
}
# What these return holds the items of their argument, or of their object.
_PASSING_ON = {"enumerate", "zip", "reversed", "list", "tuple", "items", "values", "get", "copy"}
# Methods that only put something out. One such as `update` may change what it is given.
_LOGGING = re.compile(
    r"log(_\w+)?|debug|info|warning|error|write|flush|set_(postfix|description)"
    r"|add_(scalars?|histogram|images?|figure|text)"
)


class Use(enum.IntEnum):
    """How much some code can read of an object."""

    NOTHING = 0  # It only logs to it.
    NAMED = 1  # The attributes and keys that it spells out.
    ITEMS = 2  # Also any item, if that is a container.
    ALL = 3  # It computes names, or hands the object to code that is not followed.


@lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Tell whether a module is part of the user's program, and not of an installed library."""
    package = str(module).partition(".")[0]
    is_installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return not is_installed and not is_basic(module)


def is_basic(module: str | None) -> bool:
    """Tell whether a module is part of Python, torch or this library."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "branchpar")


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return the values of a function's closure, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            variables[name] = cell.cell_contents
    return variables


class Uses:
    """Analyses a function's source for how much it can read of each object that it names.

    Without the function's source, it takes every use to be ``Use.ALL``.

    Args:
        helpers: The globals and closure variables that it names, each with its own ``Uses`` if it
            is a function that can be followed, and otherwise None.

    Attributes:
        by_name: The use of each global, closure variable, parameter, attribute and literal key.
        has_unknown_reflection: Whether it computes the name of an attribute of an object that
            was passed or returned to it, which may be any module.
    """

    def __init__(self, code: CodeType, helpers: tuple[tuple[str, Any], ...]) -> None:
        self._helpers, self._positional = dict(helpers), code.co_varnames[: code.co_argcount]
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._locals = {v for c in nested_codes(code) for v in (*c.co_varnames, *c.co_cellvars)}
        self._parents = _parents_in(code)
        self._loads: dict[str, list[ast.AST]] = {}
        names = [name for inner in nested_codes(code) for name in inner.co_names]
        self.has_unknown_reflection = not self._parents and not _REFLECTION.isdisjoint(names)
        named: list[tuple[str, ast.AST]] = []
        for node in self._parents:
            if name := _name_of(node):
                is_local = isinstance(node, ast.Name) and name in self._locals
                if is_local:
                    self._loads.setdefault(name, []).append(node)
                if not is_local or name in self._parameters:
                    named.append((name, node))
                self.has_unknown_reflection |= name in _REFLECTION and self._is_unknown(node)
        unseen = () if self._parents else (*names, *code.co_freevars, *self._parameters)
        self.by_name = dict.fromkeys(unseen, Use.ALL)
        for name, node in named:
            self.by_name[name] = max(self.by_name.get(name, Use.NOTHING), self._use(node, set()))

    def of_parameter(self, which: int | str | None) -> Use:
        """Return how much the function can read of a parameter, given by position or name."""
        name = dict(enumerate(self._positional)).get(which) if isinstance(which, int) else which
        is_known = self._parents and name in self._parameters
        return self._of_variable(str(name), set()) if is_known else Use.ALL

    def _is_unknown(self, reflection: ast.AST) -> bool:
        """Tell whether something like ``getattr`` is applied to an object that has no name."""
        call = self._parents[reflection]
        operands = call.args if isinstance(call, ast.Call) and call.func is reflection else []
        if isinstance(reflection, ast.Attribute) and reflection.attr.startswith("__"):
            operands = [reflection.value]
        elif _name_of(reflection) in ("getattr", "hasattr") and len(operands) > 1:
            if _text_of(operands[1]):
                return False
            operands = operands[:1]
        names = [(_name_of(operand), isinstance(operand, ast.Name)) for operand in operands]
        return not names or any(
            name is None or (is_variable and name in self._locals - {"self"})
            for name, is_variable in names
        )

    def _of_variable(self, name: str, seen: set[str]) -> Use:
        if name not in self._locals:
            return Use.ALL
        loads = () if name in seen else self._loads.get(name, ())
        seen.add(name)
        return max((self._use(node, seen) for node in loads), default=Use.NOTHING)

    def _use(self, node: ast.AST, seen: set[str]) -> Use:
        """Return how much of an expression's value the code around it can read."""
        match parent := self._parents[node]:
            case ast.Attribute():
                return self._use_by_attribute(parent, seen)
            case ast.Subscript(value=container, slice=key) if container is node:
                return Use.NAMED if _text_of(key) else max(Use.ITEMS, self._use(parent, seen))
            case ast.Call(func=callee) if callee is node:
                return Use.NAMED
            case ast.Call(args=arguments):
                is_placed = not any(isinstance(argument, ast.Starred) for argument in arguments)
                position = arguments.index(node) if is_placed else None  # type: ignore[arg-type]
                return self._use_as_argument(parent, position, seen)
            case ast.keyword(arg=name):
                return self._use_as_argument(self._parents[parent], name, seen)
            case ast.IfExp() | ast.BoolOp() | ast.Tuple() | ast.List():
                return max(Use.ITEMS, self._use(parent, seen))
            case ast.Assign(targets=[target]):
                return self._use_after_storing(target, seen)
            case ast.For(target=target) | ast.comprehension(target=target):
                return max(Use.ITEMS, self._use_after_storing(target, seen))
            case ast.Compare(ops=[ast.In() | ast.NotIn()], left=key) if key is not node:
                return Use.NAMED if _text_of(key) else Use.ITEMS
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.If() | ast.UnaryOp(op=ast.Not()):
                return Use.NOTHING
        return Use.ALL

    def _use_by_attribute(self, attribute: ast.Attribute, seen: set[str]) -> Use:
        name, call = attribute.attr, self._parents[attribute]
        if name in _REFLECTION or name == "__class__":
            return Use.ALL
        if not isinstance(call, ast.Call) or call.func is not attribute:
            return Use.ALL if name in _PASSING_ON else Use.NAMED
        if _name_of(call):
            return Use.NAMED
        if isinstance(self._parents[call], ast.Expr) and _LOGGING.fullmatch(name):
            return Use.NOTHING
        return max(Use.ITEMS, self._use(call, seen)) if name in _PASSING_ON else Use.ITEMS

    def _use_as_argument(self, call: Any, which: int | str | None, seen: set[str]) -> Use:
        name = getattr(getattr(call, "func", None), "id", None)
        if name is None or name in self._locals:
            return Use.ALL
        if name in self._helpers:
            return self._helpers[name].of_parameter(which) if self._helpers[name] else Use.ALL
        if name in ("isinstance", "print", "super"):
            return Use.NOTHING
        if name in ("getattr", "hasattr") and which == 0 and _text_of(call.args[1]):
            return Use.NAMED
        if name in _PASSING_ON:
            return max(Use.ITEMS, self._use(call, seen))
        return Use.ITEMS if name == "len" else Use.ALL

    def _use_after_storing(self, target: ast.AST, seen: set[str]) -> Use:
        if isinstance(target, ast.Tuple):
            return max([Use.ITEMS, *(self._use_after_storing(x, seen) for x in target.elts)])
        return self._of_variable(target.id, seen) if isinstance(target, ast.Name) else Use.ALL


_cached_uses = lru_cache(maxsize=1024)(Uses)


def uses_of(function: Any, known: dict[FunctionType, Uses | None]) -> Uses | None:
    """Return the ``Uses`` of a function of the user's, and None for anything else."""
    if type(function) is not FunctionType or not is_users(function.__globals__.get("__name__")):
        return None
    if function not in known:
        known[function] = None  # A recursive call is not followed.
        code, scope = function.__code__, function.__globals__
        names = (name for inner in nested_codes(code) for name in inner.co_names)
        named = {name: scope[name] for name in names if name in scope} | variables_of(function)
        helpers = tuple((name, uses_of(value, known)) for name, value in named.items())
        known[function] = _cached_uses(code, helpers)
    return known[function]


def use_of_first_argument(function: Any, known: dict[FunctionType, Uses | None]) -> Use:
    """Return how much a loss or a hook can read of the module that it is called with."""
    position = 0
    while isinstance(function, partial):
        function, position = function.func, position + len(function.args)
    if not isinstance(function, FunctionType):
        function, position = getattr(function, "__func__", type(function).__call__), position + 1
    uses = uses_of(function, known)
    return uses.of_parameter(position) if uses else Use.NAMED


def _text_of(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _name_of(node: ast.AST) -> str | None:
    """Return the variable, attribute or literal key that an expression loads, if it is one."""
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
            return name
        case (
            ast.Subscript(slice=key, ctx=ast.Load())
            | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_])
            | ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_])
        ):
            return _text_of(key)
    return None


@lru_cache(maxsize=16)
def _functions_in(source: str) -> list[Any]:
    with suppress(SyntaxError, ValueError):
        kinds = ast.FunctionDef, ast.Lambda
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return []


def _definitions_of(code: CodeType) -> Iterator[ast.AST]:
    """Yield the definition of some code. One line may have several lambdas."""
    for node in _functions_in("".join(linecache.getlines(code.co_filename))):
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
            yield node


def _parents_in(code: CodeType) -> dict[ast.AST, ast.AST]:
    """Return the parent of each node in the body of a function, or nothing without its source."""
    parents: dict[ast.AST, ast.AST] = {}
    for definition in _definitions_of(code):
        body = definition.body  # type: ignore[attr-defined]
        for top in body if isinstance(body, list) else [body]:
            parents[top] = definition
            parents |= {part: node for node in ast.walk(top) for part in ast.iter_child_nodes(node)}
    return parents
