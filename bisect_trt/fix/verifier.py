"""The one gate for a fix: the whole draft, on the candidate, against the original's reference."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bisect_trt.diagnose.classify.lost_digits import ruined
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.notes import dropped
from bisect_trt.diagnose.reproduce.invented import keeping_ties, without_profile
from bisect_trt.diagnose.reproduce.samples import setups
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel, holds, shapes_of
from bisect_trt.errors import InconclusiveError, first_line
from bisect_trt.experiment import Experiment, Oracle, Outcome, Status
from bisect_trt.findings import Rate
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.equivalence import Equivalence, Likeness
from bisect_trt.fix.perturb import perturbed
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.interface import interface_of
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.evaluation import Question, Tensors
from bisect_trt.report.text import number
from bisect_trt.session.start import Session
from bisect_trt.thresholds import NOTABLE_ERROR, PATIENCE_WITH_A_RACE, PATIENCE_WITH_NO_RACE
from bisect_trt.trial import Repeats, Trial, flaky
from bisect_trt.trial.expected import Strict

_PERTURBATIONS = 2
_NOT_THE_DRAFTS_FAULT = (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR)


@dataclass(frozen=True, eq=False)
class Check:
    setup: Setup
    trial: Trial  # Of the original model.
    given: bool  # The user's own sample, which no profile may leave out.
    perturbed: bool = False


@dataclass(frozen=True, eq=False)
class Grade:
    status: Status
    objection: str = ""  # Empty if it passed.
    check: Check | None = None  # The one that it failed.
    outputs: Mapping[str, Comparison] = field(default_factory=dict)  # The worst of each.
    covers: tuple[str, ...] = ()
    named: frozenset[str] = frozenset()  # The nodes that the parser refused.
    unjudged: bool = False  # Its only objection is that rounding could explain any result.
    unsteady: bool = False  # Its runs differ.

    @property
    def passed(self) -> bool:
        return not self.objection


@dataclass(frozen=True, eq=False)
class Result:
    draft: Draft
    grade: Grade


class Verifier:
    """Runs drafts on the user's samples, the profiles' bounds and inputs near them.

    Where the engine can only build, the reference stands in for it, and a grade is BUILT.
    """

    def __init__(self, model: WholeModel, session: Session) -> None:
        self._model = keeping_ties(model)
        self._engines = session.engines
        self.equivalence = Equivalence(session)
        self._oracles: dict[Draft, Oracle] = {}
        self._ruined: set[str] = set()  # Outputs that rounding alone ruins in the original.
        self._repeats = Repeats()
        self._raced: set[Check] = set()
        self.checks = self._checks()

    def expect(self, rates: Sequence[Rate]) -> None:
        """A fault that came and went has to stay away for as long as it takes to be sure."""
        for rate in rates:
            self._repeats = self._repeats.after(rate)

    def begin(self, faulty: bool = False) -> tuple[Draft, Grade]:
        """Grades the model as it is, and adds inputs near the one that it fails on.

        If it is known to be `faulty` and passes, the fault hides in the envelope, and a draft has
        to pass strictly where the original does not.
        """
        problem = self._model.problem
        original = Draft((), problem, problem.graph, problem.config)
        self._oracles[original] = self._model.context.oracle
        grade = self.full(original)
        if grade.check and grade.status not in (Status.RAN, Status.BUILT):
            setup, outcome = grade.check.setup, grade.check.trial.attempt()
            if other := without_profile(self._model, setup, outcome):
                self._model = other
                self.checks = self._checks()
                return self.begin(faulty)
        if self._model.problem.judge is None and self.checks[0].trial.expected.low_precision:
            self._ruined = set(ruined(grade.outputs))
        if self._ruined and grade.passed:
            grade = self.full(original)
        if faulty and grade.passed and grade.status is Status.RAN:
            usual = self.checks
            strictly = (c.trial.held_to(Strict(c.trial.outputs)) for c in usual)
            self.checks = [
                dataclasses.replace(c, trial=t) for c, t in zip(usual, strictly, strict=True)
            ]
            failed = (grade := self.full(original)).check
            others = [check for check in usual if not failed or check.setup is not failed.setup]
            self.checks = [*filter(None, [failed]), *others]
        near, slots = self.checks[0].setup, interface_of(self._model.context.graph).inputs
        for seed in range(_PERTURBATIONS):
            if feeds := perturbed(near.sample.feeds, slots, seed):
                sample = Sample(f"{near.sample.label} perturbed ({seed + 1})", feeds)
                if refusal := self._model.refusal(feeds):
                    self._model.listener.note(dropped(sample, refusal))
                    continue
                setup = dataclasses.replace(near, sample=sample, origin=near.sample)
                self.checks.append(Check(setup, self._model.trial_of(setup), False, perturbed=True))
        return original, grade

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        asked = ((draft, self._experiment(draft, self.checks[0])) for draft in drafts)
        self._engines.prefetch(self._engines.oracle(d.graph).job(each) for d, each in asked if each)

    def first(self, draft: Draft) -> Grade:
        """Only the check that failed last, which is the likeliest to fail again."""
        return self._grade(draft, self.checks[:1])

    def full(self, draft: Draft) -> Grade:
        grade = self._grade(draft, list(self.checks))
        if grade.passed and (objection := self.likeness(draft).objection):
            return Grade(grade.status, objection, self.checks[0])
        return grade

    def likeness(self, draft: Draft) -> Likeness:
        """A closer look than an engine's rounding allows, on the check that failed last.

        A race says nothing of the values, and may need an input that is slow on the reference.
        """
        check = min(self.checks, key=self._raced.__contains__)
        return self.equivalence(draft.problem.graph, check.trial)

    def through(self, oracle: Oracle) -> Grade:
        """Grades anything that answers for the whole original model."""
        problem = self._model.problem
        draft = Draft((), problem, problem.graph, problem.config)
        self._oracles[draft] = oracle
        return self.full(draft)

    def latency(self, draft: Draft, as_deployed: bool = False) -> float | None:
        """`as_deployed` is at the profile's opt, with the kernels that the engine settles on."""
        specialized = [check for check in self.checks if check.setup.specialized and as_deployed]
        experiment = self._experiment(draft, (specialized or self.checks)[0])
        if experiment is None or self._engines.engine.info.cannot_run:
            return None
        return self._oracle(draft)(dataclasses.replace(experiment, timed=True)).latency

    def timing_cache(self, draft: Draft) -> str:
        experiment = self._experiment(draft, self.checks[0])
        kept = experiment and dataclasses.replace(experiment, keeps_cache=True)
        return self._oracle(draft)(kept).timing_cache if kept else ""

    def outputs(self, draft: Draft) -> dict[int, Tensors]:
        """Of a draft that has passed, by the position of each of the user's samples."""
        samples, found = self._model.problem.samples, {}
        for check in (check for check in self.checks if check.given):
            position = next(i for i, each in enumerate(samples) if each is check.setup.sample)
            if experiment := self._experiment(draft, check):
                found[position] = self._oracle(draft)(experiment).tensors
        return found

    def _checks(self) -> list[Check]:
        return [
            Check(setup, self._model.trial_of(setup), setup.origin is None)
            for setup in setups(self._model)
            if setup.origin is None or not self._model.refusal(setup.sample.feeds)
        ]

    def _grade(self, draft: Draft, checks: Sequence[Check]) -> Grade:
        worst: dict[str, Comparison] = {}
        covers, status = [], Status.BUILT
        for check in checks:
            experiment = self._experiment(draft, check)
            if experiment is None and not check.given:
                continue
            self._model.listener.saw("")
            grade = self._sit(draft, check, experiment)
            self._model.listener.saw(grade.objection or "right" * (grade.status is Status.RAN))
            # Our own input hit a near tie. In low precision it may be an overflow, which counts.
            if grade.unjudged and check.perturbed and not check.trial.expected.low_precision:
                continue
            if not grade.passed:
                self._raced.update([check] * grade.unsteady)
                self.checks.insert(0, self.checks.pop(self.checks.index(check)))
                return dataclasses.replace(grade, check=check)
            if grade.outputs:
                status = grade.status
                covers.append(check.setup.sample.label)
            for name, found in grade.outputs.items():
                worst[name] = max(worst.get(name, found), found, key=lambda each: each.error)
        return Grade(status, outputs=worst, covers=tuple(covers))

    def _sit(self, draft: Draft, check: Check, experiment: Experiment | None) -> Grade:
        if experiment is None:
            return Grade(Status.BUILT, f"its profile leaves out {check.setup.sample.label}")
        trial = check.trial
        outcomes = self._distinct_outcomes(draft, trial, experiment)
        with trial.expected.meanwhile():
            first = next(outcomes)
        if not trial.expected.cheap:  # Runs that differ spare the reference a large envelope.
            outcomes, early = itertools.tee(outcomes)
            ran = (other for other in early if other.status is Status.RAN)
            if unsteady := next(filter(None, (self._unsteady(trial, first, o) for o in ran)), None):
                return unsteady
        for outcome in itertools.chain([first], outcomes):
            if outcome.status in _NOT_THE_DRAFTS_FAULT:
                raise InconclusiveError(
                    f"The engine gave no answer: {first_line(outcome.message)}."
                )
            if outcome.failed:
                named = frozenset(outcome.named_nodes)
                return Grade(outcome.status, outcome.status.value, named=named)
            if outcome.status is Status.BUILT:
                return self._on_the_reference(draft, check)
            if not (grade := self._judge(check, outcome)).passed:
                return grade
            if outcome is not first and (unsteady := self._unsteady(trial, first, outcome)):
                return unsteady
        return grade

    def _unsteady(self, trial: Trial, first: Outcome, other: Outcome) -> Grade | None:
        """Two runs can differ by more than rounding, and each still lie inside the envelope."""
        for name in trial.outputs if self._engines.engine.info.repeatable_builds else ():
            apart = trial.expected.between(name, first.tensors[name], other.tensors[name])
            if apart.wrong:
                objection = f"{name} differs from run to run, by {number(apart.error)}"
                right = trial.expected.values([name]).get(name, first.tensors[name])
                error = trial.expected.between(name, right, other.tensors[name])
                return Grade(other.status, objection, outputs={name: error}, unsteady=True)
        return None

    def _on_the_reference(self, draft: Draft, check: Check) -> Grade:
        """With every node held to its own type, so that an overflow shows."""
        if draft.graph is check.trial.graph:
            return Grade(Status.BUILT)
        if objection := self.equivalence(draft.problem.graph, check.trial).objection:
            return Grade(Status.BUILT, objection)
        held = self.equivalence.evaluate(
            draft.graph, check.trial.experiment.feeds, Question(narrow=True)
        )
        if held.gaps:
            return Grade(Status.BUILT, f"the reference cannot run {listing(held.gaps)}")
        grade = self._judge(check, Outcome(Status.RAN, held.tensors))
        return dataclasses.replace(grade, status=Status.BUILT)

    def _distinct_outcomes(
        self, draft: Draft, trial: Trial, experiment: Experiment
    ) -> Iterator[Outcome]:
        oracle = self._oracle(draft)
        first = oracle(experiment)
        yield first
        if first.status is not Status.RAN:
            return
        runs = max(self._repeats.runs, flaky.runs_to_agree(trial, first))
        bursts = Repeats(runs).bursts(self._patience(trial) * trial.engine.repeat_seconds)
        for build, burst in itertools.product(range(self._repeats.builds), bursts):
            again = oracle(dataclasses.replace(experiment, build_repeat=build, **burst))
            yield from (r for r in again.results if r.failed or not flaky.same_outcome(first, r))

    def _patience(self, trial: Trial) -> float:
        """A race hangs on the shapes. Those that it was not seen at run as long as in `run`."""
        if not self._repeats.runs_differ:
            return PATIENCE_WITH_NO_RACE
        raced = [
            shapes_of(check.trial.experiment.feeds) for check in {self.checks[0], *self._raced}
        ]
        return PATIENCE_WITH_A_RACE if shapes_of(trial.experiment.feeds) in raced else 1.0

    def _judge(self, check: Check, outcome: Outcome) -> Grade:
        trial, judge = check.trial, self._model.problem.judge
        seen = trial.judge(outcome)
        found, expected = seen.comparisons, trial.expected.values(seen.comparisons)

        def good(name: str) -> bool:
            if judge is not None:
                return judge(name, expected[name], seen.tensors[name])
            if self._model.problem.held_to_float:  # Flipped codes are noise that no engine avoids.
                return not found[name].wrong
            return found[name].right and (
                name not in self._ruined or found[name].error <= NOTABLE_ERROR
            )

        bad = [name for name in found if name not in expected or not good(name)]
        if not found:
            raise InconclusiveError("No output of the model is a tensor, so no fix can be checked.")
        if not bad:
            return Grade(outcome.status, outputs=found)
        if judge is None and all(reasons := [found[name].reason for name in bad]):
            objection = f"{listing(bad)} cannot be judged: {reasons[0]}"
            return Grade(outcome.status, objection, outputs=found, unjudged=True)
        error = max(found[name].error for name in bad)
        size = f"off by {number(error)}" if error < float("inf") else "NaN, infinite or misshapen"
        return Grade(outcome.status, f"{listing(bad)}: {size}", outputs=found)

    def _experiment(self, draft: Draft, check: Check) -> Experiment | None:
        """None if the draft's profiles do not hold the check's shapes."""
        profiles, base = draft.problem.profiles, check.trial.experiment
        order = sorted(range(len(profiles)), key=lambda index: index != base.profile)
        holding = [index for index in order if holds(profiles[index], base.feeds)]
        if profiles and not holding:
            return None
        return dataclasses.replace(
            base,
            nodes=frozenset(range(len(draft.graph.nodes))),
            outputs=draft.graph.outputs,
            config=draft.config,
            profiles=profiles,
            profile=holding[0] if holding else 0,
        )

    def _oracle(self, draft: Draft) -> Oracle:
        if draft not in self._oracles:
            self._oracles[draft] = self._engines.oracle(draft.graph)
        return self._oracles[draft]
