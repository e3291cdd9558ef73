"""Holds the names, signatures and flags that the docs show. Run it as a module to record them."""

import ast
import dataclasses
import inspect
import re
import sys
from pathlib import Path

import click
import pytest

import llamaloom as ll
from llamaloom.cli.main import cli

RECORD = Path(__file__).with_name("public_surface.txt")


def signature(function):
    """The parameters with no annotations, and `**options` spelled out."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if table := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
            module = sys.modules[inspect.unwrap(function).__module__]
            parts.append(f"**{table[1]}")
            yield from (f"{table[1]}.{key}" for key in getattr(module, table[1]).__optional_keys__)
        elif parameter.name != "self":
            bare = parameter.replace(annotation=parameter.empty)
            star = "*" if bare.kind is bare.KEYWORD_ONLY else ""
            parts.append(star + re.sub(r"<.*>", "...", str(bare)))
    return f"({', '.join(parts)})"


def members(kind):
    for name, member in inspect.getmembers(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        public = not name.startswith("_") and owner.__module__.startswith("llamaloom")
        if public and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


def python_lines():
    for name in ll.__all__:
        value = getattr(ll, name)
        if inspect.isfunction(value):
            yield name + (yield from signature(value))
        elif not inspect.isclass(value):
            yield name
        elif issubclass(value, Exception):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name
            if dataclasses.is_dataclass(value):
                yield from (
                    f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_"
                )
            elif name in CONSTRUCTED:
                yield name + (yield from signature(value.__init__))
            for key, member in members(value):
                plain = isinstance(member, property)
                yield f"{name}.{key}" + ("" if plain else (yield from signature(member)))


CONSTRUCTED = {
    *(
        prefix + name
        for prefix in ("", "Async")
        for name in ("LLM", "Model", "Embedder", "Reranker")
    ),
    "Output",
    "Request",
}


def extra_lines():
    """Read from the source, so that the record is the same with and without the extras."""
    root = Path(ll.__file__).parent
    for package in ("server", "integrations/ray", "integrations/lm_eval", "integrations/openai"):
        init = ast.parse((root / package / "__init__.py").read_text("utf-8"))
        exported = ast.literal_eval(next(n.value for n in init.body if isinstance(n, ast.Assign)))
        for path in (root / package).rglob("*.py"):
            for node in ast.parse(path.read_text("utf-8")).body:
                if getattr(node, "name", None) in exported:
                    name = f"{package.replace('/', '.')}.{node.name}"
                    yield from (name, *(f"{name}({part}=)" for part in parameters(node)))


def parameters(node):
    if isinstance(node, ast.FunctionDef):
        return [arg.arg for arg in (*node.args.args, *node.args.kwonlyargs) if arg.arg != "self"]
    fields = [part.target.id for part in node.body if isinstance(part, ast.AnnAssign)]
    init = [part for part in node.body if getattr(part, "name", None) == "__init__"]
    return parameters(init[0]) if init else fields


def command_lines():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        for parameter in cli.get_command(context, name).params:
            yield from (f"llamaloom {name} {flag}" for flag in parameter.opts)


def surface():
    root = Path(__file__).parents[1]
    pages = {root / "README.md", *root.glob("docs/*.md")} - {root / "docs" / "architecture.md"}
    text = " ".join(page.read_text("utf-8") for page in pages)
    shown = set(re.findall(r"\w+", text))

    def is_shown(line):
        names = re.findall(
            r"\w+", re.sub(r"\((\w+)=\)$", r".\1", line).split("(")[0].split(" <")[0]
        )
        return names[-1].removeprefix("Async") in shown

    # The commands' help is documentation too.
    return sorted({*filter(is_shown, [*python_lines(), *extra_lines()]), *command_lines()})


def test_the_surface_is_as_recorded():
    assert surface() == RECORD.read_text("utf-8").splitlines()


@pytest.mark.parametrize("name", [n for n in ll.__all__ if callable(getattr(ll, n))])
def test_all_that_is_exported_has_a_docstring(name):
    value = getattr(ll, name)
    assert value.__doc__
    if inspect.isclass(value):
        assert [key for key, member in members(value) if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", [n[5:] for n in ll.__all__ if n.startswith("Async")])
def test_an_async_class_has_the_methods_of_its_sync_one(name):
    sync, other = (dict(members(getattr(ll, prefix + name))) for prefix in ("", "Async"))
    assert sync.keys() <= other.keys()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", "utf-8")
