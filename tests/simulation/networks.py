"""Small numeric models on a given topology: a list that holds each node's parents."""

import json
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from tests.simulation.engine import KERNELS

ROWS, WIDTH = 4, 8
INPUT = -1


def real_topologies():
    """The data flow of real exports, from `benchmarks/topologies.py`."""
    stored = json.loads(Path(__file__).with_name("topologies.json").read_text())
    return {
        name: [[i - int(gap) for gap in gaps.split("+")] for i, gaps in enumerate(text.split())]
        for name, text in stored.items()
    }


def random_topology(rng, size, width=3):
    """Chains, and blocks of up to `width` parallel branches, one of which may be a skip."""
    parents = [[INPUT]]
    while len(parents) < size:
        fork, left = len(parents) - 1, size - len(parents)
        lengths = rng.integers(1, 7, rng.integers(1, width + 1))
        if len(lengths) == 1 or lengths.sum() >= left:
            parents.append([fork])
            continue
        lengths[0] *= rng.integers(2)
        ends = []
        for length in lengths:
            end = fork
            for _ in range(length):
                parents.append([end])
                end = len(parents) - 1
            ends.append(end)
        parents.append(ends)
    return parents


class Network:
    """Node i has the tag `n{i}` and makes the tensor `t{i}`."""

    def __init__(self, rng, parents, dtype=np.float32, gain=1.0, nonlinear=False):
        self.rng = rng
        self.nonlinear = nonlinear
        self.dtype = dtype
        self.parents = []
        self.nodes = []
        self.weights = {}
        self.input = (gain * rng.standard_normal((ROWS, WIDTH))).astype(dtype)
        self._values = {"x": self.input.astype(np.float64)}
        self._gain = gain
        for sources in parents:
            self.add(sources)

    def add(self, sources, op_type=None, weight=None):
        index = len(self.nodes)
        inputs = [f"t{source}" if source >= 0 else "x" for source in sources]
        if op_type is None:
            op_type, weight = self._choose(inputs)
        if weight is not None:
            self.weights[f"w{index}"] = np.asarray(weight).astype(self.dtype)
            self._values[f"w{index}"] = self.weights[f"w{index}"].astype(np.float64)
            inputs.append(f"w{index}")
        outputs = [f"t{index}"]
        attributes = {}
        if op_type == "Split":
            outputs, attributes = [f"t{index}a", f"t{index}"], {"axis": 1, "num_outputs": 2}
        results = KERNELS[op_type](*(self._values[name] for name in inputs))
        self._values.update(zip(outputs, results, strict=True))
        self.nodes.append(
            helper.make_node(op_type, inputs, outputs, f"n{index}", f"n{index}", **attributes)
        )
        self.parents.append(list(sources))
        return index

    def value(self, index):
        return self._values[f"t{index}"]

    def size(self, index):
        return np.sqrt(np.mean(self.value(index) ** 2))

    def add_split(self, source):
        """A Split, and the nodes that join its halves again. Returns the Split and the join."""
        split = self.add([source], "Split")
        halves = [self.add([split], "MatMul", self._rotation()[i::2]) for i in range(2)]
        self.nodes[halves[0]].input[0] = f"t{split}a"
        return split, self.add(halves, "Add")

    def model(self, outputs, rename=False):
        """Holds only the nodes that the outputs need. `rename` numbers them as another export."""
        live, pending = set(), list(outputs)
        while pending:
            if (index := pending.pop()) >= 0 and index not in live:
                live.add(index)
                pending += self.parents[index]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        graph = helper.make_graph(
            [self.nodes[index] for index in sorted(live)],
            "network",
            [helper.make_tensor_value_info("x", element, (ROWS, WIDTH))],
            [helper.make_tensor_value_info(f"t{index}", element, None) for index in outputs],
            [numpy_helper.from_array(w, n) for n, w in self.weights.items() if int(n[1:]) in live],
        )
        for position, node in enumerate(graph.node if rename else ()):
            node.name = f"other{position}"
            for names in (node.input, node.output):
                names[:] = [name.replace("t", "u") for name in names]
        for value in graph.output if rename else ():
            value.name = value.name.replace("t", "u")
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

    def _choose(self, inputs):
        rng = self.rng
        if len(inputs) > 2:
            return "Sum", None
        if len(inputs) == 2:  # Whichever does not cancel.
            alike = np.vdot(*(self._values[name] for name in inputs)) >= 0
            return ("Add" if alike else "Sub"), None
        size = np.sqrt(np.mean(self._values[inputs[0]] ** 2)) / self._gain
        draw = rng.random()
        if draw < 0.4 or not 0.5 < size < 2:
            return "MatMul", self._rotation() / size
        if self.nonlinear and draw > 0.8:
            return str(rng.choice(["Tanh", "Tanh", "Relu"])), None
        if draw < 0.6:
            return "Mul", rng.choice([-1, 1], WIDTH) * rng.uniform(0.97, 1.03, WIDTH)
        if draw < 0.85:
            return "Add", 0.03 * rng.standard_normal(WIDTH)
        return "Neg", None

    def _rotation(self):
        return np.linalg.qr(self.rng.standard_normal((WIDTH, WIDTH)))[0]
