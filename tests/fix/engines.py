"""Engines that refuse some nodes, and `fix` on them in this process."""

import dataclasses

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.engines.table import ENGINES
from bisect_trt.fix.advice import advise
from bisect_trt.fix.repair import repair
from tests.simulation.harness import simulate
from tests.support import TamperedEngine


def refusing(*op_types, named=True, gpu=True, tensorrt=False):
    """`named` is a parser that says which node. Otherwise the build fails, and names none."""

    def edit(node, build):
        if node.op_type not in op_types:
            return None
        said = f"{node.op_type} is refused"
        if named:
            nodes = {node.name: said}
            return Outcome(Status.PARSE_ERROR, stage="parse", message=said, named_nodes=nodes)
        return Outcome(Status.BUILD_ERROR, stage="build", message=said)

    engine = TamperedEngine(edit)
    engine.info = dataclasses.replace(
        engine.info,
        kind=ENGINES["tensorrt"] if tensorrt else engine.info.kind,
        cannot_run="" if gpu else "no GPU",
    )
    return engine


def fixed(
    path, model, feeds, engine, allow_unverified=False, split=False, nms_rows=None, **problem
):
    def afterwards(*given):
        repair(path, *given, allow_unverified=allow_unverified, split=split, nms_rows=nms_rows)

    found = simulate(model, feeds, engine, afterwards=afterwards, **problem)
    assert path.exists() == bool(found.fix.path)
    return found.fix


def advice_for(model, feeds, engine):
    (finding,) = simulate(model, feeds, engine, afterwards=advise).findings
    return finding.next_step
