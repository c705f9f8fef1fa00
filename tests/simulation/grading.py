"""Diagnoses a scenario, and grades the findings against the faults that were planted in it."""

from dataclasses import dataclass

from bisect_trt import thresholds
from bisect_trt.core.experiment import BuildConfig
from bisect_trt.trial.context import SearchOptions
from tests.simulation import hiding, scenarios
from tests.simulation.harness import simulate

KINDS = [*scenarios.KINDS, *hiding.KINDS]


@dataclass(frozen=True)
class Result:
    kind: str
    seed: int
    grade: str  # "exact", "inconclusive" (true, but short of the answer), "wrong", "wrong, proven".
    builds: int
    nodes: int


def diagnose(scenario, seed=0):
    network = scenario.network
    good = scenario.good_outputs and network.model(scenario.good_outputs, rename=True)
    model = network.model(scenario.outputs)
    options = SearchOptions(rebuilds=scenario.rebuilds)
    asked = {"config": BuildConfig(scenario.precision), "expected": scenario.expected}
    return simulate(model, {"x": network.input}, scenario.engine(seed), good, options, **asked)


def grade(scenario, findings):
    answers = {answer.nodes: answer for answer in scenario.answers}
    guilty = frozenset().union(*answers)
    exact = findings.verdict == scenario.verdict and len(findings.findings) == len(answers)
    wrong = findings.verdict == "agree" and bool(answers)
    earlier = set()
    for finding in findings.findings:
        named = frozenset(node.name for node in finding.nodes)
        wrong = wrong or not earlier.isdisjoint(named & guilty)  # One fault, reported again.
        earlier |= named
        answer = answers.get(named)
        false_claim = not _claims_hold(scenario, finding)
        if finding.proven and (false_claim or not named <= guilty):
            return "wrong, proven"
        wrong = wrong or false_claim or not (named & guilty or answer)
        wrong = wrong or bool(answer and answer.cause and answer.cause != finding.cause)
        exact = exact and (
            answer is not None
            and (finding.kind, finding.proven) == (answer.kind, answer.proven)
            and finding.triggered_by == answer.triggers
            and (bool(finding.hidden_by) or not answer.hidden or len(answers) > 1)
            and (finding.only_on_given_input or not scenario.only_on_input)
        )
    return "wrong" if wrong else "exact" if exact else "inconclusive"


def _claims_hold(scenario, finding):
    """Asks the simulator whether the named marks and outputs do what the finding says."""
    named = {node.name for node in finding.nodes}
    others = frozenset().union(*(answer.nodes for answer in scenario.answers)) - named
    rules = [rule for rule in scenario.rules if rule.node not in others]
    hiders, triggers = (
        [int(n[1:]) for n in names] for names in (finding.hidden_by, finding.triggered_by)
    )
    if hiders and scenario.error([*scenario.outputs, *hiders], rules) > 0.05:
        return False
    without = [index for index in scenario.outputs if index not in triggers]
    return not triggers or scenario.error(without, rules) < 0.05


def hiding_trial(kind, seed):
    """The same model healthy and faulty, on ONNX Runtime with rounded products."""
    body, node, factor = hiding.KINDS[kind]
    model, thresholds.REPEAT_SECONDS = hiding.case(body, seed), 0.01  # None of these has a race.
    healthy, faulty = hiding.diagnose(model), hiding.diagnose(model, {node: factor})
    named = [
        (finding.proven, [each.name for each in finding.nodes if not each.supporting])
        for finding in faulty.findings
    ]
    accused = healthy.findings or any(" wrong" in text for text in healthy.warnings)
    result = "exact" if named == [(True, [node])] and healthy.verdict == "agree" else "inconclusive"
    if accused or faulty.verdict == "agree":
        result = "wrong"
    if any(proven and names != [node] for proven, names in named):
        result = "wrong, proven"
    return Result(kind, seed, result, faulty.cost.builds, len(model[0].graph.node))


def trial(kind, seed, largest=None):
    if kind in hiding.KINDS:
        return hiding_trial(kind, seed)
    scenario = scenarios.make(kind, seed, largest)
    findings = diagnose(scenario, seed)
    nodes = len(scenario.network.model(scenario.outputs).graph.node)
    return Result(kind, seed, grade(scenario, findings), findings.cost.builds, nodes)
