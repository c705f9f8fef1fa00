"""Why a diagnosis cannot go on, and what to try next."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.experiment import EngineInfo, Outcome, Profile, Status
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.notes import BOUNDS, why_not
from bisect_trt.diagnose.explain.sizes import Inputs, show_feeds
from bisect_trt.engines.complaints import refuses_gpu
from bisect_trt.errors import InconclusiveError as Stop
from bisect_trt.errors import InputError, InstallError, UnfitError, first_line
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.ties import ReferenceFailure, Ties
from bisect_trt.inputs.trtexec import show_shapes
from bisect_trt.numerics.symptom import Symptom


class NoNodeError(Stop):
    """The search ran to its end, and no node could be blamed."""


def no_random_input(sample: Sample, refusal: ReferenceFailure) -> Stop:
    why = why_not(sample, refusal)
    return Stop(f"No random input could be made: {why}.", "Give a real input with --input.")


def no_input_in_profile(sample: Sample, refusal: ReferenceFailure) -> Stop:
    problem = f"No input inside the profile could be made: {why_not(sample, refusal)}."
    return Stop(problem, "Give a real input that lies inside it with --input.")


def fails_on_our_input(sample: Sample, inputs: Inputs, failure: Outcome) -> Stop:
    ours = f"{sample.label}, which we made up and the reference cannot check"
    problem = f"The engine fails on {ours}, at {show_feeds(inputs, sample.feeds)}: {failure.said}."
    return Stop(problem, "Give a real input of such shapes with --input.")


def profile_breaks_tie(ties: Ties, taken: Sequence[Profile], failure: Outcome) -> Stop:
    bounds = ((i, {n: span.shapes[i] for n, span in p.items()}) for p in taken for i in range(3))
    flags = " ".join(f"--{BOUNDS[i]}-shapes {show_shapes(shapes)}" for i, shapes in bounds)
    broken = f"The model needs {ties}, and a bound of the profile breaks this"
    problem = f"{broken}, so the engine refuses it, which is no node's fault: {failure.said}."
    return Stop(problem, f"Give these instead: `{flags}`")


def broken_by_our_values(outcome: Outcome, *, draws: bool) -> Stop:
    fed = "values for the nodes that the reference lacks"
    fed = "recorded values for its random operators" if draws else fed
    problem = (
        f"The engine takes the model, but not once it is fed {fed}, so nothing can be compared"
    )
    hint = "Cut the model before or after those nodes, and check that part."
    return Stop(f"{problem}: {outcome.said}.", hint)


def result_unseen(nodes: Sequence[str]) -> Stop:
    names = listing(nodes)
    return Stop(f"The reference cannot compute {names}, and the engine does not give its result.")


def draws_unrecorded(node: str) -> Stop:
    hint = "Export the model with the random values as an input."
    return Stop(f"{node} is random, and its values cannot be recorded.", hint)


def nothing_on_tensorrt() -> Stop:
    problem = "ONNX Runtime gave none of the nodes to its TensorRT provider."
    return Stop(problem, "See the log for why.")


def unusable_engine_file(path: str, outcome: Outcome) -> InputError:
    if not outcome.failed:
        return InputError(f"{path} has none of the model's outputs.", "Check the file.")
    hint = "An engine needs the model, TensorRT version and GPU that it was built for."
    return InputError(f"{path} does not load or run here: {outcome.said}.", hint)


def unsteady_reference() -> Stop:
    return Stop("The reference gives different answers from run to run.")


def too_many_faults(count: int) -> Stop:
    return Stop(f"The search stopped after {count} faults.")


def too_many_rounds(count: int) -> Stop:
    return Stop(
        f"The search stopped after {count} rounds, each of which uncovered another failure."
    )


def no_node_shown(symptom: Symptom) -> Stop:
    problem = f"No node could be shown to make {listing(symptom.wrong)} wrong."
    return NoNodeError(problem, "Try --strategy binary, or another input.")


def none_tied_to_outputs() -> Stop:
    return NoNodeError("Several nodes can be wrong, but none was shown to make the outputs wrong.")


def error_about_our_input(name: str) -> Stop:
    return Stop(
        f"The search ended at an error about {name}, an input that the search itself added."
    )


def no_cut_repeats(outcome: Outcome) -> Stop:
    status = outcome.status.value
    return Stop(f"The engine gives a {status} that no part of the model repeats: {outcome.said}.")


def merely_slow(outcome: Outcome) -> Stop:
    late = f"The {outcome.stage} stage ran past its deadline, and no small part of the model hangs"
    return Stop(f"{late}, so it may just be slow.", "Raise --build-timeout.")


def no_answer(outcome: Outcome) -> Stop:
    if outcome.status is Status.HARNESS_ERROR:
        return Stop(
            f"The engine could not be called: {outcome.said}.",
            "Run `bisect-trt doctor`.",
        )
    short = f"The engine ran out of memory at the {outcome.stage} stage, which is no node's fault"
    hint = "Free some memory, or use smaller shapes or another --workspace."
    return Stop(f"{short}: {outcome.said}.", hint)


def unfit(engine: EngineInfo, outcome: Outcome) -> UnfitError:
    title, said = engine.title, first_line(outcome.message or "its answer is wrong")
    if outcome.status is Status.TIMEOUT:
        return UnfitError(f"Even a two-node model times out on {title}.", "Raise --build-timeout.")
    if engine.gpu and refuses_gpu(outcome):
        problem = f"{title} refuses this GPU, the {engine.gpu}: {said}."
        return UnfitError(problem, engine.kind.if_gpu_refused)
    hint = "Check the opset and the build flags, and run `bisect-trt doctor`."
    return InstallError(f"{title} fails here even on a two-node model: {said}.", hint)
