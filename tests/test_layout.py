import ast
import subprocess
import sys

import pytest

from tests.support import ROOT, environment

PACKAGE = ROOT / "bisect_trt"
PLAIN = {"errors", "experiment", "findings", "flags", "limits", "request"}
PLAIN |= {"destinations", "own_error", "scratch"}
BELOW_API = frozenset({"diagnose", "report", "search", "engines", "graph", "numerics", "inputs"})
MAY_IMPORT = {
    **dict.fromkeys(("inputs", "graph", "numerics", "report", *PLAIN), frozenset()),
    "engines": {"graph", "numerics"},
    "search": {"graph", "numerics"},
    "diagnose": {"search", "engines", "graph", "numerics", "inputs"},
    **dict.fromkeys(("bundle", "fix"), BELOW_API),
    "api": BELOW_API | {"fix"},
    **dict.fromkeys(("library", "sweep", "testing"), BELOW_API | {"api", "library"}),
}
SOURCES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(source):
    for node in ast.walk(ast.parse((PACKAGE / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_the_layers():
    for source in SOURCES:
        layer = source.parts[0].removesuffix(".py")
        ours = {name[1] for name in imports(source) if name[0] == "bisect_trt" and name[1:]}
        if layer in MAY_IMPORT:
            assert ours <= {layer, *PLAIN, *MAY_IMPORT[layer]}, source


def test_only_the_engines_package_imports_an_engine():
    engines = {"onnxruntime", "polygraphy", "tensorrt", "tensorrt_rtx"}
    for source in SOURCES:
        if source.parts[0] != "engines":
            assert not engines & {name[0] for name in imports(source)}, source


@pytest.mark.parametrize(
    "source", [s for s in SOURCES if "worker" in s.parts or s.stem == "standalone_script"], ids=str
)
def test_code_for_other_interpreters_stands_alone_on_python_38(source):
    ast.parse((PACKAGE / source).read_text(), feature_version=(3, 8))
    allowed = {"numpy", "onnxruntime", "polygraphy", *sys.stdlib_module_names}
    assert {name[0] for name in imports(source)} <= allowed


def test_the_command_line_loads_nothing_heavy_before_it_must():
    code = "import sys, bisect_trt.cli.main; print({'numpy', 'onnx', 'rich'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment()).strip() == b"set()"
    )
