import ast
import re
from graphlib import TopologicalSorter

from stillhouse.files import bundled

PACKAGE = bundled.ROOT / "trainer/stillhouse"
PAGE = (bundled.ROOT / "docs/architecture.md").read_text("utf-8")


def imported_by(file):
    """The package's own modules, each as the parts of its path."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("stillhouse"):
            parent = tuple(node.module.split(".")[1:])
            for name in (alias.name for alias in node.names):
                yield (*parent, name) if PACKAGE.joinpath(*parent, f"{name}.py").exists() else parent


def test_imports_point_down_the_architectures_table_and_never_in_a_circle():
    rows = re.findall(r"^\| [\w ,]+ \| (`.*) \|$", PAGE, re.MULTILINE)
    levels = {
        tuple(name.strip("/").split("/")): number
        for number, row in enumerate(rows)
        for name in re.findall(r"[\w/]+", row)
    }

    def level(module):
        return levels.get(module[:2], levels[module[:1]])

    files = {file.relative_to(PACKAGE).with_suffix("").parts: file for file in PACKAGE.rglob("*.py")}
    graph = {module: set(imported_by(file)) for module, file in files.items() if not module[0].startswith("_")}
    assert [(one, other) for one in graph for other in graph[one] if level(other) < level(one)] == []
    TopologicalSorter(graph).prepare()


def test_nothing_branches_on_a_tasks_name():
    comparison = re.compile(r"""\.task(\.startswith| == | != | in )|(==|!=) ["'](sft|pretrain|distill_\w+)""")
    assert [file.name for file in PACKAGE.rglob("*.py") if comparison.search(file.read_text("utf-8"))] == []


def test_the_tree_names_every_folder():
    folders = {file.parent.name for file in PACKAGE.rglob("__init__.py")}
    assert [name for name in folders if f"{name}/" not in PAGE] == []


def test_the_modules_that_the_page_names_exist():
    named = re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", PAGE)
    assert named
    assert [name for name in named if not (PACKAGE / name).is_file()] == []
