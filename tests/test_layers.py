"""Imports run downward: a folder uses only the layers below it and its own, and no modules form a cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the bottom up. "" stands for the modules at the top of the package.
LAYERS = [
    {"errors"},
    {"_native"},
    {"_native.core"},
    {"_native.kernels"},
    {"_native.devices"},
    {"_native.memory"},
    {"_native.executor"},
    {"_native.storage"},
    {"_native.scheduler"},
    {"_native.aio"},
    {"_native.bindings"},
    {"_native.io"},
    {"_native.trace"},
    {"_native.loader"},
    {"_native.images", "_native.ipc"},
    {"", "interop", "batches"},
    {"stores"},
    {"pipeline", "files", "ipc"},
    {"data"},
    {"serving", "torch"},
    {"__init__", "__main__"},
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}
CYTHON_IMPORT = re.compile(r"^\s*(?:from (\S+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.M)
INCLUDE = re.compile(r'(?:#include|extern from) "(\w+)/\w+\.h"')


def name_of(path):
    """The module that a source file belongs to, without the leading "aiotensor."."""
    package = ROOT if path.is_relative_to(ROOT / "_native") else ROOT / "runtime" / "aiotensor"
    return ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")


def part_of(path):
    """The entry of LAYERS that a source file falls under."""
    names = name_of(path).split(".")
    if names[0] == "_native":
        return ".".join(names[:2])
    return names[0] if names[0] in HEIGHTS or path.parent.name != "aiotensor" else ""


def python_imports(node):
    """The dotted names that are imported under `node`, in functions too, but not for type checkers alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from python_imports(child)


def cython_imports(text):
    for module, names, whole in CYTHON_IMPORT.findall(text):
        yield from [whole] if whole else (f"{module}.{name}" for name in re.findall(r"\w+", names))


PYTHON = [path for path in (ROOT / "runtime/aiotensor").rglob("*.py") if "_native" not in path.parts]
NATIVE = [path for path in (ROOT / "_native").rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
PARTS = {name_of(path): part_of(path) for path in PYTHON + NATIVE}


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, the others that it imports."""
    found = {name: set() for name in PARTS}
    for path in PYTHON + NATIVE:
        text = path.read_text()
        for dotted in python_imports(ast.parse(text)) if path.suffix == ".py" else cython_imports(text):
            package, _, name = dotted.partition(".")
            if package == "aiotensor":
                while name and name not in PARTS:
                    name = name.rpartition(".")[0]
                found[name_of(path)] |= {name or "__init__"} - {name_of(path)}
    assert "_native.core.graph" in found["_native.aio.waker"] and "tensor" in found["runtime"]
    return found


def test_every_folder_has_a_layer():
    assert set(PARTS.values()) - set(HEIGHTS) == set()


def test_no_module_imports_from_a_layer_above_its_own(imports):
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in sorted(others)
        if HEIGHTS[PARTS[other]] > HEIGHTS[PARTS[module]]
    ]
    assert upward == []


def test_no_header_is_included_from_a_layer_above():
    upward = [
        f"{path.relative_to(ROOT)} includes from {folder}/"
        for path in [*NATIVE, *(ROOT / "_native").rglob("*.h")]
        for folder in INCLUDE.findall(path.read_text())
        if HEIGHTS.get(f"_native.{folder}", 0) > HEIGHTS[part_of(path)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
