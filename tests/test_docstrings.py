"""Every export, and every public method of an exported class, documents its signature."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap

import interp

EXPORTS = {name: getattr(interp, name) for name in interp.__all__}
CLASSES = {name: value for name, value in EXPORTS.items() if inspect.isclass(value)}


def list_own_classes(cls):
    """List the class and those of its bases that interp defines."""
    return [base for base in cls.__mro__ if base.__module__.startswith("interp.")]


def collect_functions():
    """Map a qualified name to each exported function and each public method."""
    functions = {name: value for name, value in EXPORTS.items() if inspect.isfunction(value)}
    for cls in CLASSES.values():
        for base in list_own_classes(cls):
            for name, member in vars(base).items():
                function = getattr(member, "__func__", member)
                # A wrapper of a library's method has the library's docstring.
                is_interp_function = inspect.isfunction(
                    function
                ) and function.__module__.startswith("interp.")
                if is_interp_function and not name.startswith("_"):
                    functions[f"{base.__name__}.{name}"] = inspect.unwrap(function)
    return functions


FUNCTIONS = collect_functions()


def parse_source(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def list_section_names(docstring, section):
    """List the names in a section of a Google-style docstring."""
    match = re.search(rf"^{section}:\n((?:    .*\n?|\n)+)", docstring or "", re.M)
    return re.findall(r"^    \**(\w+):", match[1], re.M) if match else []


def list_parameters(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def list_documented_fields(cls):
    """List the names under `Args:` or `Attributes:`, and the fields that have a docstring."""
    definition = parse_source(cls)
    docstring = ast.get_docstring(definition)
    names = list_section_names(docstring, "Args") + list_section_names(docstring, "Attributes")
    for statement, following in zip(definition.body, definition.body[1:], strict=False):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            names.append(statement.target.id)
    return names


def list_constructor_parameters(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    if issubclass(cls, tuple | dict):  # A NamedTuple or a TypedDict.
        return list(inspect.get_annotations(cls))
    if issubclass(cls, enum.Enum) or not any("__init__" in vars(x) for x in list_own_classes(cls)):
        return []
    return list_parameters(cls.__init__)


def raises_directly(function):
    """Return whether the body raises a new exception, other than an abstract method's."""
    return any(
        isinstance(node, ast.Raise) and node.exc and "NotImplemented" not in ast.unparse(node.exc)
        for node in ast.walk(parse_source(function))
    )


def test_exported_classes_have_their_own_docstring():
    assert [name for name, cls in CLASSES.items() if not ast.get_docstring(parse_source(cls))] == []


def test_constructor_parameters_are_documented():
    undocumented = []
    for name, cls in CLASSES.items():
        documented = {x for base in list_own_classes(cls) for x in list_documented_fields(base)}
        undocumented += [
            f"{name}({parameter})"
            for parameter in list_constructor_parameters(cls)
            if parameter not in documented and not parameter.startswith("_")
        ]
    assert undocumented == []


def test_functions_have_a_docstring():
    assert [name for name, function in FUNCTIONS.items() if not inspect.getdoc(function)] == []


def test_args_section_lists_exactly_the_parameters():
    mismatched = [
        name
        for name, function in FUNCTIONS.items()
        if set(list_section_names(inspect.getdoc(function), "Args"))
        != set(list_parameters(function))
    ]
    assert mismatched == []


def test_return_values_are_documented():
    undocumented = [
        name
        for name, function in FUNCTIONS.items()
        if ast.unparse(parse_source(function).returns) != "None"
        and not re.search(r"^(Returns|Yields):$", inspect.getdoc(function) or "", re.M)
    ]
    assert undocumented == []


def test_exceptions_are_documented():
    undocumented = [
        name
        for name, function in FUNCTIONS.items()
        if raises_directly(function) and not list_section_names(inspect.getdoc(function), "Raises")
    ]
    assert undocumented == []
