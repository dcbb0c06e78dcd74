"""Data flows one way. docs/architecture.md gives the reasons."""

import ast
import re
from pathlib import Path

import pytest

import hfx

ROOT = Path(hfx.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}
EVERYWHERE = {"errors", "text", "options", "compat", "extras"}
LOWER = {"arrow", "features", "targets", "parquet", "format"}
MAY_IMPORT = {
    "arrow": set(),
    "targets": set(),
    "features": {"arrow"},
    "parquet": {"arrow", "features", "targets"},
    "format": {"features", "targets", "parquet"},
    "sources": LOWER | {"crew"},
    "stages": LOWER | {"sources", "tasks", "runner", "shards"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages_import_only_downwards_and_no_stage_imports_another(package):
    allowed = MAY_IMPORT[package] | EVERYWHERE | ({package} - {"stages"})
    paths = [path for name, path in MODULES.items() if name.startswith(f"{package}.")]
    used = {
        name.split(".")[1] for path in paths for name in imports(path) if name.startswith("hfx.")
    }
    assert used
    assert used <= allowed


def test_private_names_of_dependencies_stay_in_compat():
    for name, path in MODULES.items():
        private = [each for each in imports(path) if "._" in each and not each.startswith("hfx.")]
        assert not private or name == "compat"


def test_private_attributes_of_dependencies_stay_in_compat():
    trees = {name: ast.parse(path.read_text("utf-8")) for name, path in MODULES.items()}
    del trees["compat"]
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in used if getattr(node.value, "id", "") in ("self", "cls")}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in used if re.match("_[a-z]", node.attr)}
    assert private - own == {"_asdict", "_replace", "_exit"}  # Public, despite their names.


def test_the_public_surface():
    assert hfx.__all__ == ["Export", "HfxError", "convert", "load", "migrate", "save", "verify"]
