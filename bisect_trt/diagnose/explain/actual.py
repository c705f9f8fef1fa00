"""What is said of the outputs that the user's application gave, and of a caller's mistake."""

from __future__ import annotations

from dataclasses import replace

from bisect_trt.core.findings import Actual, Evidence, Finding
from bisect_trt.diagnose.classify.caller import CallerMistake, Inquiry
from bisect_trt.diagnose.classify.mistakes import Mistake, Mistakes
from bisect_trt.diagnose.explain import describe, notes
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import confirmed
from bisect_trt.diagnose.explain.sizes import Inputs, show_sizes
from bisect_trt.diagnose.reproduce.actual import ActualOutputs
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.compare import State
from bisect_trt.report.text import sentences

_SET_SHAPE = "Call set_input_shape before every run, and check what it returns."
_SAME_RUN = (
    "Check that --input is what your application fed. Then give its engine with --engine, "
    "or the command that built it with --trtexec."
)


def describe_actual(actual: ActualOutputs | None) -> Actual | None:
    if actual is None:
        return None
    given = actual.observation.comparisons
    left_out = listing(name for name in actual.trial.outputs if name not in given)
    summary = sentences(_rounding_or_fault(actual), _beside_ours(actual))
    if left_out:
        summary += f" You gave no {left_out}."
    return Actual(actual.state, summary, describe.measurements(given), actual.same)


def without_a_run(
    actual: ActualOutputs, inquiry: Inquiry, why_not: tuple[str, str]
) -> tuple[str, str]:
    """The summary and next step where our own build could not be run, for the reason `why_not`."""
    clue, step = _clue(actual, inquiry)
    summary = sentences(_headline(actual), clue, why_not[0])
    return summary, sentences(step, why_not[1])


def unexplained(actual: ActualOutputs, inquiry: Inquiry) -> tuple[str, str]:
    """The summary and next step where our build is right, and the user's outputs do not pass."""
    clue, step = _clue(actual, inquiry)
    ours = "Our build is right."
    if not actual.ours:
        ours = "Our build is right inside the profile, but your input lies outside it."
    if actual.state == "fault":
        step = sentences(step, _SAME_RUN)
    elif not step:
        step = "Try another input, or give a tolerance that you can accept with --atol and --rtol."
    return sentences(_headline(actual), ours, clue), step


def _headline(actual: ActualOutputs) -> str:
    if actual.state == "fault":
        passing = ", though they pass your tolerance" if actual.criterion is Criterion.MET else ""
        return f"Your outputs are wrong by more than rounding{passing}."
    if actual.state == "rounding":
        failing = ", but miss your tolerance" if actual.criterion is Criterion.MISSED else ""
        return f"Your outputs differ by rounding alone{failing}."
    if actual.coarser:
        return f"Your outputs are right only if they were computed in {actual.coarser.upper()}."
    return "Your outputs cannot be judged."


def _rounding_or_fault(actual: ActualOutputs) -> str:
    observed = actual.observation
    name, found = max(observed.comparisons.items(), key=lambda item: (item[1].wrong, item[1].error))
    if found.state is State.SHAPE:
        shapes = (
            show_shape(v.shape)
            for v in (observed.tensors[name], observed.symptom.wrong[name].expected)
        )
        return "A fault: {} is {}, and should be {}.".format(name, *shapes)
    if actual.state == "fault":
        fault = f"A fault: {notes.off_by(name, found)}"
        if found.state is State.VALUES:
            fault += f", and rounding gives {100 * found.noise:.2g}%"
        return f"{fault}."
    if actual.coarser:
        coarser = f"{actual.coarser.upper()} could explain, but not this build's rounding"
        return f"{notes.off_by(name, found)}, which {coarser}."
    if actual.state == "unjudged":
        name, found = next(item for item in observed.comparisons.items() if not item[1].right)
        return f"{name} cannot be judged, as {found.reason}."
    if observed.doubtful:
        return f"Rounding, but a lot of it: {notes.doubt(observed, tolerated=False)}."
    return "Your outputs differ from the reference by rounding, and no more."


def _beside_ours(actual: ActualOutputs) -> str:
    if actual.ours is None or actual.same is None:
        return ""
    if actual.same:
        how = "the same bits" if actual.same_bits else "the same"
        if actual.ours.bad and actual.state == "fault":
            return f"Our build gives {how}, so the findings are about your outputs too."
        return f"Our build gives {how}."
    if actual.ours.bad:
        how = "in another way" if actual.state == "fault" else "where yours is not"
        return f"Our build is wrong {how}: the findings are about ours."
    return "Our build gives other values."


def _clue(actual: ActualOutputs, inquiry: Inquiry) -> tuple[str, str]:
    """What the values look like, where no mistake is named, and what to check."""
    if precision := actual.coarser or inquiry.out_of_range:
        step = f"If your build has --{precision}, give that here too."
        if actual.coarser:
            return "", step
        if actual.trial.expected.low_precision:
            step = "`bisect-trt fix` keeps such nodes in FP32."
        limited = f"when limited to the range of {precision.upper()}"
        return f"The reference gives them too {limited}.", step
    if mistakes := inquiry.lookalike:
        either = "but an engine's fault can look the same"
        what, advice = _in_words(mistakes, actual.trial.graph.inputs)
        return f"They are what the model gives when {what}, {either}.", advice
    if inquiry.all_zero:
        refused = (
            "An engine refuses to run without set_input_shape, so check what each call returns."
        )
        return "They are all zero, like a buffer that was never written.", refused
    if inquiry.as_for_zeros:
        copied = "Check that the inputs reach the GPU before the run."
        return "They are what the model gives for inputs that are all zero.", copied
    if rows := inquiry.right_rows:
        first = f"first {rows} rows are" if rows > 1 else "first row is"
        either = "which an engine's fault or a stale shape could cause"
        return f"Only the {first} right, {either}.", _SET_SHAPE
    if inquiry.tried:
        return "None of the usual mistakes in calling an engine was shown to give them.", ""
    return "", ""


def _caller(fault: CallerMistake, finding: Finding) -> Finding:
    assert fault.observation is not None
    best = fault.explanations[0]
    (what, advice), *others = (
        _in_words(each.mistakes, fault.trial.graph.inputs) for each in fault.explanations
    )
    title, wrong = fault.trial.engine.title, fault.observation.symptom.wrong
    if wrong:
        first = next(iter(wrong))
        finding = describe.with_elements(finding, first, wrong[first])
    close = f"to within {100 * best.error:.2g}%" if best.error else "exactly"
    gives = f"with that mistake, the reference gives your values {close}"
    ours = f"without it, our build on {title} is right"
    if not fault.our_build_right:
        ours = "an engine's fault could look the same, as no build was shown to be right"
    elif fault.unhonoured:
        ours = f"our build is right, but lacks {listing(fault.unhonoured)}"
    return replace(
        finding,
        summary=f"Your outputs are what the model gives when {what}.",
        cause=", ".join(dict.fromkeys(mistake.kind for mistake in best.mistakes)),
        evidence=(
            confirmed("mistake_reproduces", gives),
            Evidence("our_build_right", fault.proven, ours),
        ),
        remarks=tuple(f"It gives the same when {other}." for other, _ in others),
        next_step=advice,
    )


def _in_words(mistakes: Mistakes, inputs: Inputs) -> tuple[str, str]:
    """What is done wrong, and what to do."""
    said = [_one_in_words(mistake, inputs) for mistake in mistakes]
    return ", and ".join(what for what, _ in said), " ".join(dict.fromkeys(do for _, do in said))


def _one_in_words(mistake: Mistake, inputs: Inputs) -> tuple[str, str]:
    names, verb = listing(mistake.tensors), "read" if mistake.on_output else "fed"
    subject = f"{names} {'are' if len(mistake.tensors) > 1 else 'is'}"
    if mistake.shapes:
        shapes = show_sizes(inputs, dict(zip(mistake.tensors, mistake.shapes, strict=True)))
        only = "only the first row is computed, as " if mistake.kind == "first row" else ""
        return f"{only}the engine runs at {shapes}", _SET_SHAPE
    if mistake.kind == "first row":
        whole = "Copy every row to and from the GPU, and check the batch size of the engine."
        return f"only the first row of {names} is {'written' if mistake.on_output else verb}", whole
    if mistake.kind == "layout":
        order = _order(mistake.axes)
        if mistake.on_output:
            how = (
                f"stored {order}, but read in the model's order"
                if mistake.stored_so
                else f"read {order}"
            )
            return f"{subject} {how}", "Read it in the shape and format that the engine reports."
        advice = "Transpose it to the model's order and then copy it, as np.ascontiguousarray does."
        return f"{subject} fed {order}", advice
    if mistake.kind == "channel order":
        how = f"with the channels on axis {mistake.axes[0]} reversed"
        return f"{subject} {verb} {how}", "Convert between BGR and RGB."
    if mistake.kind == "element type":
        engine, caller = mistake.types
        has = f"{'gives' if mistake.on_output else 'takes'} {engine}"
        return (
            f"{subject} {verb} as {caller} where the engine {has}",
            "Use the type that get_tensor_dtype reports.",
        )
    by_name = "Bind each tensor by its name, never by its position."
    if set(mistake.tensors) == set(mistake.sources) and len(mistake.tensors) == 2:
        return f"{names} are swapped", by_name
    pairs = zip(mistake.tensors, mistake.sources, strict=True)
    return listing(f"{name} gets the values of {source}" for name, source in pairs), by_name


def _order(axes: tuple[int, ...]) -> str:
    rank = len(axes)
    known = {
        (0, *range(2, rank), 1): "channels-last",
        (0, rank - 1, *range(1, rank - 1)): "channels-first",
    }
    name = known.get(axes) if rank > 3 else None
    return name or f"with its axes in the order {', '.join(map(str, axes))}"


WORDS: Words = {CallerMistake: _caller}
