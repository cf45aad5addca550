"""Find in a function's bytecode which variables and attributes it can use, and on which objects."""

import dis
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
INDIRECT = _BY_NAME | {"vars", "dir"}
_IGNORED = {"PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME"}
_CONSUMERS = "POP_", "STORE_", "DELETE_", "JUMP_", "END_", "LIST_", "SET_", "MAP_ADD", "DICT_"
_ENDS = "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"
_WHOLE_DICT = {"update", "items", "values", "copy", "pop", "setdefault", "dict"}
LENGTH = "__len__"  # Among the keys of a name, it stands for a call of ``len``.
_JUMPS = frozenset(dis.hasjrel)


class Path(NamedTuple):
    """A variable, and the attributes that are read from it in turn, as in ``self.config.beta``.

    Attributes:
        is_rebound: Whether the variable may hold another object later in the same call.
    """

    variable: str
    is_global: bool
    attributes: tuple[str, ...] = ()
    is_rebound: bool = False


class _Operand(NamedTuple):
    """What the bytecode analysis knows of one value on the interpreter's stack.

    Attributes:
        name: The variable or attribute that it was loaded from, unless that is a local.
        method_of: If the value is the method ``get``, the ``name`` of the object it belongs to.
        prefix: If the value is an f-string, its leading literal text.
    """

    path: Path | None = None
    text: str | None = None
    name: str | None = None
    method_of: str | None = None
    prefix: str = ""


_UNKNOWN = _Operand()


class Accesses:
    """The variables, attributes and keys that a function's bytecode can use, without its callees.

    Attributes:
        paths: Attribute chains such as ``self.a.b``, whose objects can be looked up in a frame.
        names: All other attributes, which may belong to any object.
        methods: Like ``names``, for attributes that are only called.
        optional: The attributes that the function asks for with ``getattr`` or ``hasattr``.
        has_literal_keys: Whether the function seems to index dicts only by literal strings.
        opened: The objects of which any attribute may be used. None is an unknown object.
        computed: By the offset of a call such as ``getattr``, its object, and its computed name
            or how that begins.
        keys: By variable or attribute, its literal keys, as in ``options["rate"]``. None if it is
            also used in any other way.
        subscripts: All literal strings that are used as an index.
        lines: Where each name is first stored, or else first loaded, and whether it is stored.
    """

    def __init__(self, code: CodeType) -> None:
        self.globals: set[str] = set()
        self.imports: set[str] = set()
        self.paths: set[Path] = set()
        self.names: set[str] = set()
        self.opened: set[Path | None] = set()
        self.computed: dict[int, tuple[Path | None, Path | None, str]] = {}
        self.methods: set[str] = set()
        self.optional: set[str] = set()
        self.has_literal_keys = _WHOLE_DICT.isdisjoint(code.co_names)
        self.subscripts: set[str] = set()
        self.lines: dict[str, tuple[bool, int]] = {}
        self._keys: dict[str, set[str]] = {}
        self._open_uses: Counter[str] = Counter()  # Loads that no index or call accounts for.
        self._stack: list[_Operand] = []
        self._first = Path(code.co_varnames[0], False) if code.co_argcount else None
        instructions = list(dis.get_instructions(code))
        self._rebound = _rebound_variables(code, instructions)
        self._follow(instructions)
        if any(self._open_uses[name] for name in INDIRECT & self.globals):  # As in map(vars, ...).
            self.opened.add(None)
        uses = self._open_uses.items()
        self.keys = {name: None if count else self._keys.get(name, set()) for name, count in uses}
        self.paths -= {path._replace(attributes=path.attributes[:-1]) for path in self.paths}

    def _follow(self, instructions: list[dis.Instruction]) -> None:
        """Simulate the stack in one pass. Where branches join, keep what holds on both."""
        arriving: dict[int, list[_Operand]] = {}
        is_reached = True
        for instruction in instructions:
            if (other := arriving.pop(instruction.offset, None)) is not None:
                self._stack = _merged(self._stack, other) if is_reached else other
            elif not is_reached:
                self._stack = []
            if instruction.opcode in _JUMPS:
                stack, target = self._stack[:], instruction.argval
                _apply_effect(stack, instruction, jump=True)
                arriving[target] = _merged(stack, arriving.get(target, stack))
            if instruction.opname not in _IGNORED:
                self._step(instruction)
            is_reached = not instruction.opname.startswith(_ENDS)

    def _step(self, instruction: dis.Instruction) -> None:
        operation, value, stack = instruction.opname, instruction.argval, self._stack
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if instruction.opcode in dis.hasname or operation.endswith("_DEREF"):
            self._note_line(instruction)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            self.globals.add(value)
            path = Path(value, True) if operation == "LOAD_GLOBAL" else None
            stack += [self._loaded(value, path)] * effect
        elif operation == "LOAD_DEREF":
            stack.append(self._loaded(value, self._path_to(value)))
        elif "LOAD_FAST" in operation:
            stored = _stored_by(instruction)
            self._pop(len(stored))
            stack += [_Operand(self._path_to(name)) for name in _variables(value)[len(stored) :]]
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            stack.append(_Operand(text=value if type(value) is str else None))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._attribute(self._pop(1)[0], value, is_method=effect > 0)] * (effect + 1)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            self._attribute(self._pop(-effect)[-1], value)
        elif operation == "CALL":
            self._call(self._pop(value + 2), instruction.offset)
        elif operation == "BUILD_STRING":
            stack.append(_Operand(prefix=self._pop(value)[0].text or ""))
        elif operation == "COPY":
            operands = self._pop(value)
            self._open_uses.update(filter(None, [operands[0].name or operands[0].method_of]))
            stack += [*operands, operands[0]]
        elif operation == "SWAP":
            first, *middle, last = self._pop(value)
            stack += [last, *middle, first]
        else:
            self._note_other(instruction)
            _apply_effect(stack, instruction, jump=False)

    def _note_other(self, instruction: dis.Instruction) -> None:
        operation, value = instruction.opname, instruction.argval
        is_subscript = operation == "BINARY_OP" and instruction.argrepr == "[]"
        if is_subscript or operation.endswith("_SUBSCR"):
            self._stack += (operands := self._pop(2))
            container, key = operands
            self._index(container.name, key)
            if key.path is not None and container.path is not None and container.path.is_rebound:
                self.has_literal_keys = False
        elif operation == "CONTAINS_OP":
            self._stack += (operands := self._pop(2))
            self._index(operands[1].name, operands[0])
        elif operation.endswith(("_GLOBAL", "_GLOBALS")):
            self.globals.add(value)
        elif operation == "IMPORT_NAME":
            self.imports.add(value)
        elif operation == "MATCH_CLASS":
            self.opened.add(None)
        elif instruction.opcode in dis.hasname:
            self._attribute(_UNKNOWN, value)

    def _pop(self, count: int) -> list[_Operand]:
        operands = self._stack[max(0, len(self._stack) - count) :]
        del self._stack[len(self._stack) - len(operands) :]
        return [_UNKNOWN] * (count - len(operands)) + operands

    def _path_to(self, variable: str) -> Path:
        return Path(variable, False, is_rebound=variable in self._rebound)

    def _loaded(self, name: str, path: Path | None) -> _Operand:
        self._open_uses[name] += 1
        return _Operand(path, name=name)

    def _attribute(self, owner: _Operand, name: str, *, is_method: bool = False) -> _Operand:
        if name == "__dict__":
            self.opened.add(None if owner.path and owner.path.is_rebound else owner.path)
        elif name == "__getattribute__":  # As a rule, a class passes on what it is asked.
            self.opened.add(self._first)
        path = owner.path and owner.path._replace(attributes=(*owner.path.attributes, name))
        if path is None or path.is_rebound:
            (self.methods if is_method else self.names).add(name)
        else:
            self.paths.add(path)
        operand = self._loaded(name, path)
        return operand._replace(method_of=owner.name) if name == "get" else operand

    def _index(self, name: str | None, key: _Operand) -> None:
        if key.text is not None:
            self.subscripts.update({key.text} - {LENGTH})
            if name is not None:
                self._keys.setdefault(name, set()).add(key.text)
                self._open_uses[name] -= 1

    def _call(self, operands: list[_Operand], offset: int) -> None:
        """Record a call. The function is operand 0 or 1, depending on the Python version."""
        function = next((operand for operand in operands[1::-1] if operand.name), _UNKNOWN)
        first, second, *_ = *operands[2:], _UNKNOWN, _UNKNOWN
        result, name = _UNKNOWN, function.name
        if name == "get":
            self._index(function.method_of, first)
        elif function.path == Path("len", True):
            self._index(first.name, _Operand(text=LENGTH))
        elif name in ("attrgetter", "methodcaller"):
            for operand in operands[2 : 3 if name == "methodcaller" else None]:
                self.names.update((operand.text or "").split("."))
                self.opened.update([None] if operand.text is None else ())
        elif name == "__setattr__" and second.text is not None and len(operands) == 5:
            self._attribute(first, second.text)
        elif name in INDIRECT and function.path == Path(name, True):
            self._open_uses[name] -= 1
            if name in _BY_NAME and second.text is not None:
                attribute = self._attribute(first, second.text)
                self.optional.add(second.text)
                result = attribute if name == "getattr" and len(operands) == 4 else _UNKNOWN
            else:
                self.computed[offset] = first.path, second.path, second.prefix
        self._stack.append(result)

    def _note_line(self, instruction: dis.Instruction) -> None:
        is_store = instruction.opname.startswith(("STORE_", "DELETE_"))
        line = instruction.positions and instruction.positions.lineno
        if line and is_store > self.lines.get(instruction.argval, (-1,))[0]:
            self.lines[instruction.argval] = is_store, line


@lru_cache(maxsize=8192)
def accesses_of(code: CodeType) -> Accesses:
    return Accesses(code)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _variables(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return the variables of an instruction. From Python 3.13 on, there may be two."""
    return value if isinstance(value, tuple) else (value,)


def _stored_by(instruction: dis.Instruction) -> tuple[str, ...]:
    if not instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DE")):
        return ()
    return _variables(instruction.argval)[: 1 if "LOAD" in instruction.opname else None]


def _rebound_variables(code: CodeType, instructions: list[dis.Instruction]) -> set[str]:
    """Return the local variables that may hold more than one object during a call."""
    loops = [range(i.argval, i.offset) for i in instructions if i.opcode in _JUMPS]
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags >> 2 & 3).bit_count()
    stores = Counter([*code.co_varnames[:count], *code.co_freevars])
    for instruction in instructions:
        for variable in _stored_by(instruction):
            stores[variable] += 1 + any(instruction.offset in loop for loop in loops)
    return {variable for variable, count in stores.items() if count > 1}


def _apply_effect(stack: list[_Operand], instruction: dis.Instruction, *, jump: bool) -> None:
    """Apply any instruction's effect to the simulated stack, marking its results as unknown."""
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
    if instruction.opname.startswith("BUILD_") and not instruction.arg:
        results = effect
    else:
        results = max(0, effect) + (not instruction.opname.startswith(_CONSUMERS))
    del stack[max(0, len(stack) + effect - results) :]
    stack += [_UNKNOWN] * results


def _merged(first: list[_Operand], second: list[_Operand]) -> list[_Operand]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [a if a == b else _UNKNOWN for a, b in pairs][::-1]
