"""What the checks are asked about."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from bisect_trt.core.experiment import Status
from bisect_trt.diagnose.reproduce.actual import ActualOutputs
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.quantisation.study import Study


class Origin(enum.Enum):
    OUR_BUILD = "our build"
    ENGINE_FILE = "your engine file"
    FIXED_MODEL = "the changed model"


@dataclass(frozen=True, eq=False)
class Subject:
    """Something that gives the model's outputs, with what it gave on each input."""

    origin: Origin
    model: WholeModel  # The user's, whose reference decides what is right.
    runs: Sequence[ModelRun]
    # Restates a run in terms of the subject's graph, so that its inner tensors can be made outputs.
    # None for an engine file, which cannot be rebuilt with more outputs.
    own_nodes: Callable[[ModelRun], ModelRun] | None = None
    not_run: tuple[str, str] | None = None  # Why there is no engine at all, and what to do.
    actual: ActualOutputs | None = None
    rebuild: Subject | None = None  # Of an engine file: our build of the same model.
    ruined: Collection[str] = ()  # Of a changed model: outputs that rounding ruined before.
    study: Callable[[], Study] | None = None  # Of what quantisation costs.

    def that_ran(self) -> Iterator[ModelRun]:
        return (each for each in self.runs if each.observation.outcome.status is Status.RAN)

    def rebuilt(self, run: ModelRun) -> ModelRun | None:
        """What our build gave on the same input."""
        ours = self.rebuild.runs if self.rebuild else ()
        return next((each for each in ours if each.setup is run.setup), None)
