"""What a function's bytecode does and reads, independent of its file name and line numbers."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import pairwise, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LAYOUT_OPERATIONS = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
"""These depend on line breaks, or on whether an import was compiled in the same notebook cell."""
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


def normalize_code(code: CodeType) -> list[Any]:
    """Return the signature, instructions and exception table of `code` as plain values."""
    instructions = _list_instructions(code)
    offsets = [instruction.offset for instruction in instructions]

    def normalize_argument(instruction: dis.Instruction) -> Any:
        if isinstance(instruction.argval, CodeType):
            return normalize_code(instruction.argval)
        if instruction.opcode in dis.hasjrel:
            return bisect_left(offsets, instruction.argval)
        if isinstance(instruction.argval, frozenset):  # Its order differs between processes.
            return sorted(map(repr, instruction.argval))
        return repr(instruction.argval)

    return [
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
        code.co_argcount,
        code.co_flags & (CO_VARARGS | CO_VARKEYWORDS),
        [(instruction.opname, normalize_argument(instruction)) for instruction in instructions],
        [
            [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
            for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        ],
    ]


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of each function or comprehension that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def get_closure_values(function: FunctionType) -> dict[str, Any]:
    """Return the free variables of `function` that are bound, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # The enclosing function has not assigned it.
            continue
    return values


def get_referenced_values(function: FunctionType) -> dict[str, Any]:
    """Return the globals, builtins and free variables that `function` reads, by dotted name.

    An attribute of a module is resolved, so `helpers.scale(x)` gives the function `helpers.scale`.
    """
    closure = get_closure_values(function)
    namespace = function.__builtins__ | function.__globals__  # type: ignore[attr-defined]
    values = {name: value for name, value in closure.items() if not isinstance(value, ModuleType)}
    for code in iter_code_objects(function.__code__):
        instructions = _list_instructions(code)
        for index, instruction in enumerate(instructions):
            if instruction.opname not in (*_GLOBAL_LOADS, "LOAD_DEREF"):
                continue
            scope = namespace if instruction.opname in _GLOBAL_LOADS else closure
            if (name := instruction.argval) not in scope or name == "__name__":
                continue
            value = scope[name]
            for load in takewhile(lambda x: x.opname == "LOAD_ATTR", instructions[index + 1 :]):
                if not (isinstance(value, ModuleType) and hasattr(value, load.argval)):
                    break
                name, value = f"{name}.{load.argval}", getattr(value, load.argval)
            values[name] = value
    return values


def get_attribute_names(code: CodeType) -> set[str]:
    """Return the names that `code` imports from a module, or reads from anything but `self`."""
    return {
        instruction.argval
        for nested_code in iter_code_objects(code)
        for previous, instruction in pairwise(_list_instructions(nested_code))
        # A combined instruction has a tuple of variable names, of which the last is on top.
        if instruction.opname in ("LOAD_ATTR", "IMPORT_FROM")
        and (previous.argval[-1:] if isinstance(previous.argval, tuple) else (previous.argval,))
        != ("self",)
    }


def list_imported_modules(code: CodeType) -> list[str]:
    """Return the module named by each `import` statement in `code`."""
    return [
        instruction.argval
        for nested_code in iter_code_objects(code)
        for instruction in _list_instructions(nested_code)
        if instruction.opname == "IMPORT_NAME"
    ]


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in _LAYOUT_OPERATIONS
    ]
