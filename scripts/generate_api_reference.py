"""Write docs/api.md from the signatures and docstrings of the public API.

Signatures are copied from the source, because the `repr` of an annotation depends on the Python version.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import peerage
import peerage.hf

API_REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "api.md"

# The `fmt:off` comment stops `ruff format` from reformatting the generated code blocks.
_HEADER = """# API reference

<!-- fmt:off -->

`make docs` generates this page from the docstrings. Its examples are fragments that omit imports and inputs.
For complete scripts, see [Examples](examples.md)."""

_MAX_LINE_LENGTH = 110
# A Google-style section: a title line, then indented or blank lines.
_SECTION = re.compile(r"^([A-Z]\w+(?: \w+)?):\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)
_ENTRY_NAME = re.compile(r"^(\*{0,2}\w+(?:, \*{0,2}\w+)*): ", re.MULTILINE)


def format_section(section: re.Match[str]) -> str:
    """Return a docstring section as Markdown, in which `name: description` entries are a list."""
    body = textwrap.dedent(section[2])
    if _ENTRY_NAME.match(body):
        body = _ENTRY_NAME.sub(r"- `\1`: ", re.sub(r"\n +", " ", body))
    return f"**{section[1]}**\n\n{body}"


def format_signature(name: str, function: ast.FunctionDef, source: str) -> str:
    """Return the signature of `function` under `name`, without `self`."""

    def format_parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
        return " = ".join(ast.get_source_segment(source, node) for node in (parameter, default) if node)

    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (format_parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + format_parameter(arguments.kwarg))
    parameters = [parameter for parameter in parameters if parameter != "self"]

    if function.type_params:
        name += f"[{', '.join(ast.get_source_segment(source, node) for node in function.type_params)}]"
    returns = "" if function.name == "__init__" else f" -> {ast.get_source_segment(source, function.returns)}"
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > _MAX_LINE_LENGTH:
        signature = f"{name}(\n" + "".join(f"    {parameter},\n" for parameter in parameters) + f"){returns}"
    return signature


def format_entry(heading: str, signature: str, node: ast.ClassDef | ast.FunctionDef) -> str:
    docstring = _SECTION.sub(format_section, f"{ast.get_docstring(node) or ''}\n")
    return f"{heading}\n\n```python\n{signature}\n```\n\n{docstring}".strip()


def format_export(qualified_name: str, export: Any) -> list[str]:
    """Return the entry of a function, or those of a class, its `forward` and its documented methods."""
    source = inspect.getsource(export)
    (node,) = ast.parse(source).body
    heading = f"## `{qualified_name}`"
    if isinstance(node, ast.FunctionDef):
        return [format_entry(heading, format_signature(node.name, node, source), node)]

    methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef)}
    constructor = methods.get("__init__")
    signature = format_signature(node.name, constructor, source) if constructor else f"{node.name}()"
    entries = [format_entry(heading, signature, node)]
    for name, method in methods.items():
        is_public_method = not name.startswith("_") and callable(getattr(export, name))  # Not a property.
        if is_public_method and (name == "forward" or ast.get_docstring(method)):
            signature = format_signature(name, method, source)
            entries.append(format_entry(f"### `{node.name}.{name}`", signature, method))
    return entries


def render_api_reference() -> str:
    exports = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (peerage, peerage.hf)
        for name in sorted(module.__all__)
    }
    index = ",\n".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in exports)
    entries = [entry for name, export in exports.items() for entry in format_export(name, export)]
    return "\n\n".join([_HEADER, index, *entries]) + "\n"


if __name__ == "__main__":
    API_REFERENCE_PATH.write_text(render_api_reference(), encoding="utf-8")
