"""Rows of a sweep, made without running anything."""

from bisect_trt.cli.main import make_parser
from bisect_trt.core.findings import Finding, Findings, NodeInfo
from bisect_trt.sweep import record
from bisect_trt.sweep.plan import Row


def entry(verdict, *nodes, model="m.onnx", file="1", op="Relu", complete=True, build_only=False):
    built = verdict == "builds"
    row = Row(model, flags=("--build-only",) * (built or build_only))
    if verdict == "error":
        return record.Entry(row, "error", "It cannot be read.")
    kind, cause = ("unsupported", "parse error") if verdict == "fails" else ("operator", "")
    found = Findings(
        "inconclusive" if built else verdict,
        tuple(Finding(kind, True, (NodeInfo(name, op),), cause=cause) for name in nodes),
        summary=f"It ends in {verdict} at {nodes}.",
        complete=complete,
        model={"path": model, "sha256": file},
        only_built=built,
    )
    return record.entry_of(row, found, "stamp")


def execute(*words):
    """The command, in this process."""
    arguments = make_parser().parse_args(list(map(str, words)))
    return arguments.execute(arguments)
