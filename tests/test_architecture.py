"""The rules of the code that import-linter does not hold. docs/architecture.md has the reasons."""

import ast
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import hfx

ROOT = Path(hfx.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_private_names_of_dependencies_stay_in_compat():
    for name, path in MODULES.items():
        private = [each for each in imports(path) if "._" in each and not each.startswith("hfx.")]
        assert not private or name.endswith(".compat"), name


def foreign_private_attributes(source):
    """The private attributes that a module uses and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in used if ast.unparse(node.value) in ("self", "cls", "super()")}
    public = {"_asdict", "_replace", "_exit"}  # Despite their names.
    return {node.attr for node in used if re.match("_[a-z]", node.attr)} - own - public


def test_private_attributes_of_dependencies_stay_in_compat():
    found = {
        name: foreign_private_attributes(path.read_text("utf-8")) for name, path in MODULES.items()
    }
    assert "_indices" in found["data.compat"]
    assert {name: used for name, used in found.items() if used and "compat" not in name} == {}


def test_every_class_says_what_it_is():
    trees = [ast.parse(path.read_text("utf-8")) for path in MODULES.values()]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert len(classes) > 100
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_the_public_surface():
    functions = "compact convert files inspect load load_from_disk migrate save verify"
    assert hfx.__all__ == ["Export", "HfxError", *functions.split()]
    assert hfx.__version__ == metadata.version("hfx")


def test_importing_hfx_imports_no_heavy_library():
    script = "import sys, hfx; print(*{'datasets', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
