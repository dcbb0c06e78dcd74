"""The rules of the code that import-linter does not hold. docs/architecture.md has the reasons."""

import ast
import re
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path

import hfx

ROOT = Path(hfx.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}


def parsed(path):
    return ast.parse(path.read_text("utf-8"))


def module_name(name):
    return f"hfx.{name}".removesuffix(".__init__")


def imports(path):
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_private_names_of_dependencies_stay_in_compat():
    for name, path in MODULES.items():
        private = [each for each in imports(path) if "._" in each and not each.startswith("hfx.")]
        assert not private or name.endswith(".compat"), name


def defined_names(tree):
    """Functions, fields, and attributes that are set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


def foreign_private_names(tree, namespace, inherited=frozenset()):
    """The private names of other packages that a module uses or overrides."""
    own = set(defined_names(tree))
    used = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    found = {n.attr for n in used if not (is_on_self(n) and n.attr in inherited)} - own
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.ClassDef)):
        bases = getattr(namespace.get(node.name), "__mro__", ())[1:]
        theirs = {
            name for base in bases if not base.__module__.startswith("hfx") for name in vars(base)
        }
        mentioned = {each.attr for each in ast.walk(node) if is_on_self(each)}
        found |= theirs & (mentioned | set(defined_names(node)))
    public = {"_asdict", "_replace", "_exit", "_fields"}  # Despite their names.
    return {name for name in found if re.match("_[a-z]", name)} - public


def test_an_override_counts_as_a_private_name():
    source = "import logging\nclass Log(logging.Logger):\n def _log(self): self._log, self._cache"
    exec(source, namespace := {})
    assert foreign_private_names(ast.parse(source), namespace) == {"_log", "_cache"}


def test_private_attributes_of_dependencies_stay_in_compat():
    trees = {name: parsed(path) for name, path in MODULES.items() if name != "__main__"}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    found = {
        name: foreign_private_names(tree, vars(import_module(module_name(name))), ours)
        for name, tree in trees.items()
    }
    assert "_indices" in found["data.compat"]
    assert {name: used for name, used in found.items() if used and "compat" not in name} == {}


def test_only_the_clean_up_chooses_what_a_commit_removes():
    def builds_one(node):
        is_call = isinstance(node, ast.Call)
        return is_call and "Removal" in map(ast.unparse, [node.func, *node.args[:1]])

    found = {name for name, path in MODULES.items() if any(map(builds_one, ast.walk(parsed(path))))}
    assert found == {"format.cleanup", "format.manifest", "stores.repository"}


def test_no_test_module_imports_another():
    tests = list(Path(__file__).parent.rglob("*.py"))
    assert len(tests) > 50
    found = {
        path.name: name
        for path in tests
        for name in imports(path)
        if re.search(r"(^|\.)(test_\w+|conftest)\b", name)
    }
    assert found == {}


def test_the_first_line_of_each_module_says_its_job():
    docstrings = {name: ast.get_docstring(parsed(path)) or "" for name, path in MODULES.items()}
    first_lines = {name: text.partition("\n")[0] for name, text in docstrings.items()}
    assert [name for name, line in first_lines.items() if not line.endswith(".")] == []
    assert len(set(first_lines.values())) == len(first_lines)


def test_every_class_says_what_it_is():
    trees = map(parsed, MODULES.values())
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert len(classes) > 100
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_the_public_surface():
    functions = "compact convert files inspect load load_from_disk map migrate save stream verify"
    assert hfx.__all__ == ["Export", "HfxError", *functions.split()]
    assert hfx.__version__ == metadata.version("hfx")


def test_importing_hfx_imports_no_heavy_library():
    script = "import sys, hfx; print(*{'datasets', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
