"""Writes tests/simulation/topologies.json from models that `benchmarks.zoo` exported.

    python -m benchmarks.topologies MODEL.onnx ...

Each node is written as the distances back to its parents. Nodes that compute only with weights or
shapes are left out.
"""

import json
import sys
from pathlib import Path

import onnx


def data_flow(model):
    place = {value.name: -1 for value in model.graph.input}
    entries = []
    for node in model.graph.node:
        parents = sorted({place[name] for name in node.input if name in place})
        if parents and node.op_type != "Shape":
            place.update(dict.fromkeys(node.output, len(entries)))
            entries.append("+".join(str(len(entries) - parent) for parent in parents))
    return " ".join(entries)


if __name__ == "__main__":
    flows = {Path(path).stem: data_flow(onnx.load(path)) for path in sys.argv[1:]}
    target = Path(__file__).parent.parent / "tests/simulation/topologies.json"
    target.write_text(json.dumps(flows, indent=0) + "\n")
