"""What is said of a run with `--build-only`."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.experiment import EngineInfo, Shape
from bisect_trt.diagnose.explain.describe import family, listing
from bisect_trt.diagnose.explain.sizes import Inputs, show_sizes
from bisect_trt.errors import InconclusiveError as Stop

NOT_RUN = "--build-only was given"


def builds(engines: Sequence[EngineInfo]) -> tuple[str, str]:
    titles = listing(engine.title for engine in engines)
    verb = "builds" if len(engines) == 1 else "build"
    summary = f"{titles} {verb} the model. It was not run, so no values were compared."
    where = " on a machine with a GPU" if any(engine.kind.trtexec for engine in engines) else ""
    return summary, f"To check its results, run it{where} without --build-only."


def at_one_shape(inputs: Inputs, shapes: dict[str, Shape]) -> str:
    built = show_sizes(inputs, shapes)
    hint = "Give the profile that you deploy with --min-shapes and --max-shapes."
    free = f"No profile covers the free dimensions of {listing(family(list(shapes), inputs))}"
    return f"{free}, so the model was built only for {built}. {hint}"


def unexplained() -> Stop:
    problem = "The model does not build, and no node could be blamed."
    return Stop(problem, "See the engine's log, and give a real input with --input.")
