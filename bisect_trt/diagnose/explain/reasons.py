"""Why a check did not pass, and what to try next."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.experiment import EngineInfo, Outcome
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reproduce.closer_look import CloserLook
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.report.text import counted, number

Said = tuple[str, str]  # The reason, and the next step.

EXPECTED_DIFFERS = "The expected outputs differ from the reference."
NO_TENSOR_OUTPUT = "No output of the model is a tensor, so none could be compared.", ""
_OTHER_INPUT = "Try another input, or judge by --atol and --rtol."
_SAME_BUILD = "Give the command that built it with --trtexec, or try --rebuilds 8."


def gives_no_values(subject: Subject, run: ModelRun) -> Said:
    label, outcome = run.setup.sample.label, run.observation.outcome
    if run.invalid:
        return f"The model cannot take {label}.", ""
    if subject.origin is Origin.ENGINE_FILE:
        step = "Give the shapes that it was built for, and inputs that lie inside them."
        return f"Your engine file fails on {label}: {outcome.said}.", step
    return f"The engine fails on {label}: {outcome.said}.", ""


def not_run(subject: Subject) -> Said:
    return subject.not_run or only_built(subject.model.context.engine)


def only_built(engine: EngineInfo) -> Said:
    built = f"{engine.title} parses and builds the model, but cannot compare results"
    step = "Run the same command on a machine with an NVIDIA GPU."
    return f"{built}: {engine.cannot_run}.", f"{step} To pass on a build alone, add --build-only."


def wrong_outputs(subject: Subject, run: ModelRun) -> Said:
    if (ours := subject.rebuilt(run)) and not ours.bad:
        differ = (
            "Your engine file is wrong and our rebuild is right, so they were built differently"
        )
        if len(subject.runs) > 1:
            return f"{differ}. It shows on {run.setup.sample.label}.", _SAME_BUILD
        return f"{differ}.", _SAME_BUILD
    if run.criterion is Criterion.NOT_APPLIED:
        return _off(run, list(run.observation.symptom.wrong)), ""
    return _off(run, run.model.missed(run.trial, run.observation)), ""


def further_off(output: str, theirs: ModelRun, ours: ModelRun) -> Said:
    off = notes.off_by(output, theirs.observation.comparisons[output])
    own = f"{100 * ours.observation.comparisons[output].error:.2g}%"
    more = "That is more than rounding usually gives, so they may have been built differently."
    return f"In your engine file {off}, against {own} in our rebuild. {more}", _SAME_BUILD


def ruined_by_rounding(run: ModelRun, outputs: Sequence[str]) -> str:
    return _off(run, outputs)


def _off(run: ModelRun, outputs: Sequence[str]) -> str:
    error = max(run.observation.comparisons[name].error for name in outputs)
    size = (
        f"off by {number(error)}" if error < float("inf") else "NaN, infinite or of the wrong shape"
    )
    return f"{listing(outputs)} {'are' if len(outputs) > 1 else 'is'} {size}."


def runs_differ(subject: Subject, run: ModelRun) -> Said:
    if rate := run.rate:
        return f"The outputs are wrong in {rate.wrong} of {counted(rate.trials, rate.varies)}.", ""
    name, apart = next(iter(run.apart.items()))
    return f"{name} differs from run to run, by {number(apart.error)}.", ""


def unjudged(subject: Subject, run: ModelRun) -> Said:
    if (ours := subject.rebuilt(run)) and not ours.unjudged:
        doubt = notes.doubt(run.observation, tolerated=False)
        return f"Our rebuild is right, but your engine file may not be: {doubt}.", _SAME_BUILD
    name = run.unjudged[0]
    why = run.observation.comparisons[name].reason
    return f"The output {name} cannot be judged: {why}.", _OTHER_INPUT


def wrong_stretches(look: CloserLook) -> Said:
    if not look.wrong_ends:
        name = look.better_when_marked[0]
        off = notes.off_by(name, look.run.observation.comparisons[name])
        closer = "It is far closer with inner tensors as extra outputs, so a fusion loses accuracy."
        return f"{off}, more than rounding usually gives. {closer}", _OTHER_INPUT
    assert look.stretches is not None
    ends, worst = listing(look.wrong_ends), look.stretches.nodes(look.wrong_ends[0])
    wrong = f"With inner tensors marked as outputs, the engine gets {ends} wrong"
    wrong += f", most of all in {listing(look.run.trial.names(worst))}."
    return f"{wrong} Your build may have the same fault, too faint to show.", _OTHER_INPUT


def build_lacks(problem: Problem) -> Said:
    flags = listing(problem.unhonoured, 8)
    if problem.build_only:
        lacks = f"The model builds, but our build lacks {flags}, so yours may not."
        step = "To check the build without a flag, leave it out."
        return f"{lacks} No values were compared.", step
    lacks = f"our build lacks {flags}, which can change the numbers"
    return f"The engines agree, but {lacks}.", "Check your own engine file with --engine."


def marks_fail(outcome: Outcome) -> Said:
    blind = "The outputs are right, but their rounding could hide a fault in one node"
    fails = f"with inner tensors marked as outputs, the engine fails: {outcome.said}"
    return f"{blind}, and {fails}.", "To judge by the outputs alone, give --atol and --rtol."


def not_compared(outputs: Sequence[str]) -> Said:
    return (
        f"Only tensors can be compared, and {listing(outputs)} came as another kind of value.",
        "",
    )


def only_nan(run: ModelRun, tensor: str) -> Said:
    label = run.setup.sample.label
    nan = f"On {label} the reference gives only NaN for {tensor}, so nothing can be judged there."
    return nan, "Try another input."


def void_input(run: ModelRun) -> Said:
    why = f"on {run.setup.sample.label}, {run.void}"
    made = f"No input could be made that suits the model: {why}."
    return made, "Give a real input with --input."


def unknown_nodes(nodes: Sequence[str]) -> Said:
    unknown = f"The reference does not implement {listing(nodes)}, so that part was not checked."
    step = "Say what it computes with --definitions, or give the right outputs with --expected."
    return f"{unknown} No fault was found before or after it.", step


def random_outputs(outputs: Sequence[str]) -> Said:
    drawn = f"A random operator gives {listing(outputs)}, so there is nothing to compare."
    return f"{drawn} No fault was found elsewhere.", "Cut the model before the random operator."


def unknown_node_or_export(nodes: Sequence[str]) -> Said:
    either = f"the fault is in {listing(nodes)}, which the reference does not implement"
    differ = "The expected outputs differ from the engine's, and no other node is wrong"
    return f"{differ}. Either {either}, or in the export.", "Check the plugin by itself."
