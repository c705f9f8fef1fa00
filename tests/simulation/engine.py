"""A NumPy engine that fuses, rounds, and misbehaves by rule.

Like a real engine it sees only the ONNX model that it is given. Rules know a node by the tag in its
doc string, so they also hold for a renumbered export.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from bisect_trt.core.experiment import EngineInfo, Layer, Outcome, Status
from tests.simulation.rounding import RoundingEngine

_LARGEST_LAYER = 4
KERNELS = {
    "Add": lambda a, b: [a + b],
    "Sub": lambda a, b: [a - b],
    "Mul": lambda a, b: [a * b],
    "Sum": lambda *terms: [sum(terms)],
    "Neg": lambda a: [-a],
    "Abs": lambda a: [np.abs(a)],
    "Tanh": lambda a: [np.tanh(a)],
    "Relu": lambda a: [np.maximum(a, 0)],
    "QuantizeLinear": lambda a, scale: [np.rint(a / scale).clip(0, 255)],
    "DequantizeLinear": lambda a, scale: [a * scale],
    "Identity": lambda a: [a],
    "MatMul": lambda a, b: [a @ b],
    "Split": lambda a: np.split(a, 2, axis=1),
    "Equal": lambda a, b: [a == b],
    "Where": lambda c, a, b: [np.where(c, a, b)],
}


@dataclass(frozen=True)
class View:
    """What a rule may depend on: which tagged nodes were built, linked and marked."""

    present: frozenset
    marked: frozenset
    links: frozenset
    output_count: int


class SimulatedEngine:
    def __init__(self, rules=(), seed=0, unfused=False, repeatable=True, noise=True):
        self.rules = rules
        self.info = EngineInfo(
            "simulated", probed=True, shows_unfused=unfused, repeatable_builds=repeatable
        )
        self.most_outputs = 0
        self._active = {}
        self._noise = noise
        self._rng = np.random.default_rng(seed)

    def build(self, build):
        self._other, self._active = None, {}
        if any(node.op_type not in (*KERNELS, "Cast") for node in build.model.graph.node):
            self._other = RoundingEngine().build(build.model)  # Such as the product's probes.
            return Outcome(Status.BUILT)
        return self.load(build.model)

    def load(self, model):
        graph = model.graph
        self._nodes = list(graph.node)
        self._weights = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        self._outputs = [value.name for value in graph.output]
        self.most_outputs = max(self.most_outputs, len(self._outputs))
        maker = {name: node.doc_string for node in self._nodes for name in node.output}
        view = View(
            frozenset(maker.values()),
            frozenset(maker[name] for name in self._outputs if name in maker),
            frozenset((maker.get(n), node.doc_string) for node in self._nodes for n in node.input),
            len(self._outputs),
        )
        self._active = {}
        for rule in self.rules:
            if rule.applies(view) and self._rng.random() < rule.build_rate:
                if rule.failure is not None:
                    return Outcome(rule.failure, stage="build", message=rule.message)
                self._active.setdefault(rule.node, []).append(rule)
        self._layers = self._fuse()
        layers = tuple(
            Layer(f"layer{i}", tuple(n.name for n in nodes), (f"__t{i}",))
            for i, nodes in enumerate(self._layers)
        )
        return Outcome(Status.BUILT, layers=layers)

    def run(self, feeds, experiment=None):
        if experiment is not None and self._other:
            return Outcome(Status.RAN, self._other(dict(feeds)))
        values = {**self._weights, **feeds}
        with np.errstate(all="ignore"):
            for node in self._nodes:
                inputs = [values[name] for name in node.input]
                results = self._compute(node, inputs)
                for rule in self._active.get(node.doc_string, ()):
                    if self._rng.random() < rule.run_rate:
                        results[-1] = rule.corrupt(results[-1], inputs).astype(results[-1].dtype)
                values.update(zip(node.output, results, strict=True))
        unfused = {}
        if experiment is not None and experiment.unfused:
            # As measured on TensorRT-RTX: only some are shown, and some come flattened.
            for i, nodes in enumerate(self._layers):
                if (luck := zlib.crc32(nodes[-1].name.encode()) % 8) > 1:
                    value = values[nodes[-1].output[0]]
                    unfused[f"__t{i}"] = value.reshape(-1) if luck == 2 else value
        return Outcome(Status.RAN, {name: values[name] for name in self._outputs}, unfused=unfused)

    def _compute(self, node, inputs):
        if node.op_type == "Cast":
            return [inputs[0].astype(helper.tensor_dtype_to_np_dtype(node.attribute[0].i))]
        dtype = inputs[-1].dtype
        wide = [v if v.dtype.char in "?f" else v.astype(np.float32) for v in inputs]
        if self._noise and node.op_type == "MatMul":
            wide = [_ten_bits(value) for value in wide]
        results = KERNELS[node.op_type](*wide)
        return [result if result.dtype == bool else result.astype(dtype) for result in results]

    def _fuse(self):
        """A pointwise node joins its producer's layer, unless someone else needs the tensor."""
        readers = {}
        for node in self._nodes:
            for name in node.input:
                readers[name] = readers.get(name, 0) + 1
        layers, open_end = [], {}
        for node in self._nodes:
            joins = [
                name
                for name in node.input
                if name in open_end and readers[name] == 1 and name not in self._outputs
                if node.op_type != "MatMul" and len(open_end[name]) < _LARGEST_LAYER
            ]
            layer = open_end.pop(joins[0]) if joins else []
            if not joins:
                layers.append(layer)
            layer.append(node)
            if len(node.output) == 1:
                open_end[node.output[0]] = layer
        place = {node.name: position for position, node in enumerate(self._nodes)}
        return sorted(layers, key=lambda nodes: place[nodes[-1].name])


def _ten_bits(value):
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.rint(mantissa * 2048), exponent - 11)
