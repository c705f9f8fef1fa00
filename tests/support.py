"""Test doubles: ONNX Runtime made to misbehave, in this process or in a worker."""

import os
import sys
import textwrap
from pathlib import Path

import onnx
import onnxruntime as ort

from bisect_trt.core.experiment import EngineInfo, Outcome, Status
from bisect_trt.graph import weights
from bisect_trt.graph.index import all_nodes

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
ON_ORT = ("--candidate", "onnxruntime")


def environment(**variables):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, "COLUMNS": "80", **variables}


def parse(text, opset=21):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1]> {text}'
    )
    for node in all_nodes(model.graph.node):
        node.name = node.output[0]
    return model


def named(findings):
    return [[node.name for node in finding.nodes] for finding in findings.findings]


def session_of(model, optimised=False):
    options = ort.SessionOptions()
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_on_ort(model, feeds, optimised=False):
    return session_of(model, optimised).run(None, feeds)


class TamperedEngine:
    """Unoptimised ONNX Runtime, with `edit(node, build)` applied to each node before the build."""

    info = EngineInfo("tampered", float32_bits=14)

    def __init__(self, edit=lambda node, build: None):
        self.edit = edit
        self.builds = []

    def build(self, build):
        self.builds.append(build)
        model = onnx.ModelProto.FromString(build.model.SerializeToString())
        for tensor in filter(weights.is_external, weights.all_tensors(model.graph)):
            weights.embed(tensor, build.weights_folder)
        for node in list(all_nodes(model.graph.node)):
            if refusal := self.edit(node, build):
                return refusal
        self.session = session_of(model)
        return Outcome(Status.BUILT)

    def run(self, feeds, experiment):
        names = [output.name for output in self.session.get_outputs()]
        try:
            return Outcome(
                Status.RAN, dict(zip(names, self.session.run(names, dict(feeds)), strict=True))
            )
        except Exception as error:
            return Outcome(Status.RUN_ERROR, stage="run", message=str(error))


def swapping(name, op_type):
    """An engine that runs the node `name` as another operator."""

    def edit(node, build):
        if node.name == name:
            node.op_type, node.domain = op_type, ""

    return TamperedEngine(edit)


def patched_python(folder, before_session="", version=""):
    """An interpreter that runs `before_session`, with `model` and `options`, at each build."""
    folder.mkdir()
    hook = textwrap.indent(textwrap.dedent(before_session) or "pass", " " * 4)
    (folder / "sitecustomize.py").write_text(
        "import os, signal, time\nimport onnxruntime as ort\n"
        f"ort.__version__ = {version!r} or ort.__version__\n"
        "real = ort.InferenceSession\n"
        "def session(model, options, *arguments, **named):\n"
        "    model = open(model, 'rb').read() if isinstance(model, str) else model\n"
        f"{hook}\n"
        "    return real(model, options, *arguments, **named)\n"
        "ort.InferenceSession = session\n"
    )
    script = folder / "python"
    script.write_text(
        f'#!/bin/sh\nPYTHONPATH="{folder}:$PYTHONPATH" exec "{sys.executable}" "$@"\n'
    )
    script.chmod(0o755)
    return script
