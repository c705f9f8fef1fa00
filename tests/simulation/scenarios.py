"""Seeded scenarios: a model, the engine's rules, and the right answer."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from bisect_trt.core.experiment import Status
from tests.simulation.engine import SimulatedEngine
from tests.simulation.networks import Network, random_topology, real_topologies
from tests.simulation.rules import Rule

EFFECTS = ("offset", "offset", "rows", "element", "nan")


@dataclass(frozen=True)
class Answer:
    nodes: frozenset
    kind: str
    proven: bool = True
    triggers: tuple = ()
    hidden: bool = False
    cause: str = ""


@dataclass
class Scenario:
    network: Network
    outputs: list
    rules: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    good_outputs: list | None = None
    verdict: str = "diverge"
    rebuilds: int | None = None
    only_on_input: bool = False
    unfused: bool = False
    precision: str = ""  # As --fp16 or --bf16 would ask.
    expected: dict = field(default_factory=dict)
    visible: float = 0.3  # How far each fault must move the output.

    def engine(self, seed=0):
        return SimulatedEngine(self.rules, seed, self.unfused, repeatable=self.rebuilds is None)

    def error(self, outputs=None, rules=None):
        """How wrong the main output is, by the simulator alone."""
        rules = self.rules if rules is None else rules
        rules = [dataclasses.replace(r, run_rate=1, build_rate=1) for r in rules]
        model, results = self.network.model(outputs or self.outputs), []
        for engine in (SimulatedEngine(), SimulatedEngine(rules)):
            if engine.load(model).failed:
                return np.inf
            results.append(engine.run({"x": self.network.input}).tensors[f"t{self.outputs[0]}"])
        right, got = (result.astype(np.float64) for result in results)
        return np.nan_to_num(np.linalg.norm(got - right) / np.linalg.norm(right), nan=np.inf)


class Draft:
    """Helpers with which each kind places its faults."""

    def __init__(self, rng, topology, **options):
        self.rng = rng
        self.network = Network(rng, topology, **options)
        self.last = len(topology) - 1
        self.live = [int(n.name[1:]) for n in self.network.model([self.last]).graph.node]
        self.scenario = Scenario(self.network, [self.last], unfused=bool(rng.integers(2)))

    def node(self):
        return int(self.rng.choice(self.live[:-1]))

    def chain(self, length):
        chain = [self.node()]
        while len(chain) < length and (
            above := [p for p in self.network.parents[chain[0]] if p >= 0]
        ):
            chain.insert(0, int(self.rng.choice(above)))
        return chain if len(chain) == length else self.chain(length)

    def head(self, source, length):
        nodes = [source]
        for _ in range(length):
            nodes.append(self.network.add([nodes[-1]]))
        return nodes[1:]

    def plant(self, node, nodes=None, kind=None, answer=None, **conditions):
        nodes = nodes or [node]
        conditions.setdefault("effect", str(self.rng.choice(EFFECTS)))
        self.scenario.rules.append(Rule(f"n{node}", **conditions))
        kind = kind or ("operator" if len(nodes) == 1 else "fusion")
        self.scenario.answers.append(Answer(frozenset(tags(nodes)), kind, **(answer or {})))

    def plant_fusion(self):
        chain = self.chain(int(self.rng.integers(2, 5)))
        self.plant(chain[-1], chain, fused=tags(chain), answer={"hidden": True})
        return chain

    def end_in_precision_fault(self, last, nodes, cause, proven=True):
        self.scenario.outputs = [self.head(last, 6)[-1]]
        answer = Answer(frozenset(tags(nodes)), "precision", proven, cause=cause)
        self.scenario.answers.append(answer)

    def add_outputs(self, *outputs):
        bystander = self.head(self.node(), 1)[0]
        self.scenario.outputs += [int(i) for i in self.rng.permutation([bystander, *outputs])]


def tags(nodes):
    return tuple(f"n{index}" for index in nodes)


def healthy(draft):
    """Wrong only if looked at, like a fused attention that overflows once it is taken apart."""
    node = draft.node()
    draft.scenario.rules.append(Rule(f"n{node}", "nan", marked=tags([node])))
    draft.scenario.verdict = "agree"


def plain(draft):
    draft.plant(draft.node())


def faint(draft):
    """Off by 3%. At the output that is 1% or more, which a deep model's envelope often covers."""
    draft.plant(draft.node(), effect="slight")
    draft.scenario.visible = 0.01


def hidden(draft):
    """Reports 3645, 4400, 4804 and 4606."""
    draft.plant_fusion()


def triggered(draft):
    """o1 and o3: a head downstream, or the node's own tensor, is also an output."""
    node = draft.node()
    head = draft.head(node, int(draft.rng.integers(3)))
    trigger = [node, *head][-1]
    draft.add_outputs(trigger)
    nodes = [node, *head]
    answer = {"triggers": (f"t{trigger}",)}
    draft.plant(node, nodes, answer=answer, linked=tags(nodes), marked=tags([trigger]))


def triggered_with_good(draft):
    triggered(draft)
    draft.scenario.good_outputs = [draft.last]


def triggered_from_afar(draft):
    """Reports 305, 2091, 3258 and 3452: the output is on an unrelated node."""
    node, (trigger,) = draft.node(), draft.head(draft.node(), 1)
    draft.add_outputs(trigger)
    answer = {"triggers": (f"t{trigger}",)}
    draft.plant(node, [node, trigger], answer=answer, marked=tags([trigger]))


def cured_by_good(draft):
    """The export with more outputs is the right one."""
    chain = draft.plant_fusion()
    draft.scenario.good_outputs = [draft.last, chain[0], draft.head(draft.node(), 1)[0]]


def non_monotone(draft):
    """Wrong only if A is marked and B is not."""
    before, node = draft.chain(2)
    (trigger,) = draft.head(node, 1)
    draft.add_outputs(trigger)
    conditions = {"marked": tags([trigger]), "unmarked": tags([draft.rng.choice([before, node])])}
    draft.plant(node, [node, trigger], answer={"triggers": (f"t{trigger}",)}, **conditions)


def marks_create_a_fault(draft):
    """A real fault, and another that exists only where we look."""
    (hidden if draft.rng.integers(2) else plain)(draft)
    taken = set().union(*(answer.nodes for answer in draft.scenario.answers))
    while f"n{(node := draft.node())}" in taken:
        continue
    draft.scenario.rules.append(
        Rule(f"n{node}", str(draft.rng.choice(EFFECTS)), marked=tags([node]))
    )


def marks_break_the_build(draft):
    """Reports 1698, 2346, 3592, 3161, 4443 and 4338."""
    plain(draft)
    node = draft.node()
    while f"n{node}" in draft.scenario.answers[0].nodes:
        node = draft.node()
    draft.scenario.rules += [
        Rule(f"n{node}", marked=tags([node]), failure=Status.BUILD_ERROR, message="no tactic"),
        Rule("", min_outputs=48, failure=Status.OUT_OF_MEMORY, message="out of memory"),
    ]


def vanishes_when_cut(draft):
    node = draft.node()
    draft.plant(node, kind="fusion", answer={"proven": False}, min_nodes=len(draft.live) - 1)


def several(draft):
    """In series, so NaN is left out: one NaN covers every error upstream of it."""
    for _ in range(draft.rng.integers(2, 4)):
        (hidden if draft.rng.random() < 0.3 else plain)(draft)
    rules = draft.scenario.rules
    rules[:] = [dataclasses.replace(r, effect="offset") if r.effect == "nan" else r for r in rules]


def flaky_runs(draft):
    draft.plant(draft.node(), kind="nondeterministic", run_rate=draft.rng.uniform(0.3, 0.8))


def flaky_builds(draft):
    draft.plant(draft.node(), kind="nondeterministic", build_rate=draft.rng.uniform(0.4, 0.7))
    draft.scenario.rebuilds = 12


def real_data_only(draft):
    draft.plant(draft.node(), above=15.0)
    draft.scenario.only_on_input = True


def build_failure(draft):
    chain = draft.chain(int(draft.rng.integers(1, 4)))
    failure = {"failure": Status.BUILD_ERROR, "message": "Could not find any implementation"}
    draft.plant(
        chain[-1], chain, "unsupported", {"hidden": len(chain) > 1}, fused=tags(chain), **failure
    )
    draft.scenario.verdict = "fails"


def fp16_overflow(draft):
    """No rule: the type itself runs out, just before a scale that would bring the value back."""
    network = draft.network
    large = network.add([network.add([draft.last], "Mul", 300.0)], "Mul", 900.0)
    back = network.add([network.add([large], "Mul", 1 / 900)], "Mul", 1 / 300)
    draft.end_in_precision_fault(back, [large], "overflow")


def fp16_underflow(draft):
    network = draft.network
    small = network.add([network.add([draft.last], "Mul", 2.0**-11)], "Mul", 2.0**-14)
    back = network.add([network.add([small], "Mul", 2.0**14)], "Mul", 2.0**11)
    draft.end_in_precision_fault(back, [small], "underflow")


def fp16_cancellation(draft):
    """An offset that is added and taken off again takes the value's digits with it."""
    network = draft.network
    offset = 4096 * network.size(draft.last)
    back = network.add([network.add([draft.last], "Add", offset)], "Sub", offset)
    draft.end_in_precision_fault(back, [back], "cancellation", proven=False)


def bf16_drift(draft):
    """Each of many nodes keeps the signal, and doubles whatever has strayed from it."""
    network, last = draft.network, draft.last
    rows = network.value(last)
    along = np.linalg.pinv(rows) @ rows
    draft.scenario.precision = "bf16"
    for _ in range(round(np.log2(1200 / np.sqrt(len(draft.live))))):
        last = network.add([last], "MatMul", 2 * np.eye(len(along)) - along)
    draft.end_in_precision_fault(last, [], "drift", proven=False)


def fp16_clamped_constant(draft):
    """An FP32 model under --fp16, in which only a constant is out of range."""
    network = draft.network
    large = network.add([network.add([draft.last], "Mul", 2.0**-10)], "Mul", 2.0**20)
    draft.scenario.precision = "fp16"
    draft.end_in_precision_fault(network.add([large], "Mul", 2.0**-10), [large], "clamped constant")


def quantiser_saturation(draft):
    """The range covers a third of the values' own. The user expects the float model's outputs."""
    network = draft.network
    positive = network.add([draft.last], "Abs")
    scale = network.value(positive).max() / 3 / 255
    quantised = network.add([positive], "QuantizeLinear", scale)
    restored = network.add([quantised], "DequantizeLinear", scale)
    draft.end_in_precision_fault(restored, [quantised], "saturation")
    model = network.model(draft.scenario.outputs)
    for node in model.graph.node:
        if node.op_type.endswith("Linear"):
            node.op_type = "Identity"
            del node.input[1:]
    (engine := SimulatedEngine()).load(model)
    draft.scenario.expected = engine.run({"x": network.input}).tensors


def bf16_healthy(draft):
    draft.scenario.precision = "bf16"
    draft.scenario.verdict = "agree"


HALF = {"dtype": np.float16}
NONLINEAR = {"nonlinear": True}
KINDS = {
    **{
        place.__name__: (place, {})
        for place in (
            healthy,
            plain,
            hidden,
            triggered,
            triggered_with_good,
            triggered_from_afar,
            cured_by_good,
            non_monotone,
            marks_create_a_fault,
            marks_break_the_build,
            vanishes_when_cut,
            several,
            flaky_runs,
            flaky_builds,
            build_failure,
        )
    },
    "real_data_only": (real_data_only, {"gain": 40.0}),
    "fp16_healthy": (healthy, HALF),
    "fp16_plain": (plain, HALF),
    "fp16_overflow": (fp16_overflow, HALF),
    "fp16_underflow": (fp16_underflow, HALF),
    "fp16_cancellation": (fp16_cancellation, HALF),
    "bf16_drift": (bf16_drift, {}),
    "fp16_clamped_constant": (fp16_clamped_constant, {}),
    "quantiser_saturation": (quantiser_saturation, {}),
    "bf16_healthy": (bf16_healthy, {}),
    "faint": (faint, {}),
    "nonlinear_healthy": (healthy, NONLINEAR),
    "nonlinear_plain": (plain, NONLINEAR),
    "nonlinear_hidden": (hidden, NONLINEAR),
    "nonlinear_faint": (faint, NONLINEAR),
}


def make(kind, seed, largest=None):
    """Even seeds take a real topology. Faults are placed again until each shows at the output."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    real = [t for t in real_topologies().values() if largest is None or len(t) <= largest]
    place, options = KINDS[kind]
    while True:
        if seed % 2 == 0 and real:
            topology = real[rng.integers(len(real))]
        else:
            topology = random_topology(rng, int(rng.integers(40, largest or 600)))
        draft = Draft(rng, topology, **options)
        place(draft)
        scenario = draft.scenario
        faults = scenario.rules[: len(scenario.answers)]
        groups = [answer.nodes for answer in scenario.answers]
        apart = len(frozenset().union(*groups)) == sum(map(len, groups))
        if apart and all(scenario.error(rules=[rule]) > scenario.visible for rule in faults):
            return scenario
