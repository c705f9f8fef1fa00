import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest

from bisect_trt.diagnose.checks import CHECKS, LAST_CHECKS
from bisect_trt.engines.table import ENGINES
from tests.support import ROOT, environment

PACKAGE = ROOT / "bisect_trt"
# From the bottom up. Each part may import those of earlier rows.
LAYERS = [
    "errors thresholds engines.table".split(),
    "system core.__init__".split(),
    "core.options core.tasks".split(),
    ["core.findings"],
    ["core.experiment"],
    "graph numerics report".split(),
    ["definitions"],
    "engines inputs quantisation trial".split(),
    ["conversion"],
    ["diagnose"],
    ["session"],
    "fix bundle".split(),
    ["api"],
    "sweep testing".split(),
    ["cli"],
    "__init__ __main__".split(),
]
RANK = {part: rank for rank, row in enumerate(LAYERS) for part in row}
SOURCES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
STEPS = [s for s in SOURCES if s.parts[0] in ("diagnose", "trial") and "explain" not in s.parts]


@functools.cache
def nodes(source):
    return tuple(ast.walk(ast.parse((PACKAGE / source).read_text())))


def imports(source):
    """Each as the parts of its full name, with relative ones resolved."""
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["bisect_trt", *source.parts][: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def part_of(name):
    return ".".join(name[:2]) if ".".join(name[:2]) in RANK else name[0]


def test_imports_point_down_the_layers_in_every_package():
    for source in SOURCES:
        own = part_of(source.with_suffix("").parts)
        ours = {
            part_of(name[1:]) for name in imports(source) if name[1:] and name[0] == "bisect_trt"
        }
        assert {part for part in ours - {own} if RANK[part] >= RANK[own]} == set(), source


def test_steps_make_no_finding_and_only_the_method_records_one():
    for source in STEPS:
        names = {name[-1] for name in imports(source)}
        if str(source) not in ("diagnose/__init__.py", "diagnose/record.py", "diagnose/verdict.py"):
            assert not names & {"Record", "Finding", "Findings", "Evidence"}, source


def test_only_one_file_makes_a_verdict():
    """Others may ask what the verdict is, in a comparison or a table. None can set or return it."""
    makers = set()
    for source in SOURCES:
        for node in nodes(source):
            if isinstance(node, ast.Call):
                sets = any(keyword.arg in ("verdict", "only_built") for keyword in node.keywords)
                if sets or getattr(node.func, "id", getattr(node.func, "attr", "")) == "Findings":
                    makers.add(str(source))
            if isinstance(node, ast.Return | ast.Assign | ast.Call | ast.IfExp | ast.keyword):
                values = (n.value for n in ast.iter_child_nodes(node) if type(n) is ast.Constant)
                if {"agree", "diverge"}.intersection(values):
                    makers.add(str(source))
    assert makers == {"diagnose/verdict.py"}


def test_every_check_has_a_row_in_the_table():
    files = {source.stem for source in SOURCES if source.parts[:2] == ("diagnose", "checks")}
    rows = {check.name for check in (*CHECKS, *LAST_CHECKS)}
    assert rows == files - {"__init__", "result", "subject"}


def test_steps_hold_no_sentence():
    for source in STEPS:
        tree = list(nodes(source))
        documentation = {node.value for node in tree if isinstance(node, ast.Expr)}
        texts = [n.value for n in tree if isinstance(n, ast.Constant) and n not in documentation]
        assert not [t for t in texts if isinstance(t, str) and t.endswith(".")], source


def test_no_code_outside_the_adapters_compares_an_engines_name():
    for source in (s for s in SOURCES if not is_guest(s)):
        compared = (
            n for node in nodes(source) if isinstance(node, ast.Compare) for n in ast.walk(node)
        )
        assert not {n.value for n in compared if isinstance(n, ast.Constant)} & set(ENGINES), source


def is_guest(source):
    return "worker" in source.parts or source.stem in ("standalone_script", "scratch")


def test_only_the_engines_package_imports_an_engine():
    engines = {"onnxruntime", "polygraphy", "tensorrt", "tensorrt_rtx"}
    for source in SOURCES:
        if source.parts[0] != "engines":
            assert not engines & {name[0] for name in imports(source)}, source


@pytest.mark.parametrize("source", [s for s in SOURCES if is_guest(s)], ids=str)
def test_code_for_other_interpreters_stands_alone_on_python_38(source):
    ast.parse((PACKAGE / source).read_text(), feature_version=(3, 8))
    allowed = {"numpy", "onnxruntime", "polygraphy", *sys.stdlib_module_names}
    guests = ("bisect_trt.engines.worker.", "bisect_trt.system.scratch.")
    outside = (name for name in imports(source) if not ".".join(name).startswith(guests))
    assert {name[0] for name in outside} <= allowed


def test_the_command_line_loads_nothing_heavy_before_it_must():
    code = "import sys, bisect_trt.cli.main; print({'numpy', 'onnx', 'rich'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment()).strip() == b"set()"
    )


def test_no_test_imports_a_benchmark():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) benchmarks\b", path.read_text(), re.M), path


def test_the_modules_of_graph_import_each_other_in_no_circle():
    needs = {
        source.stem: {name[2] for name in imports(source) if name[:2] == ["bisect_trt", "graph"]}
        for source in SOURCES
        if source.parts[0] == "graph"
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(needs)
