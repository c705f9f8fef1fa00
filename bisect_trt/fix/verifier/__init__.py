"""Runs a whole draft on the candidate, and puts it to the checks that `run` makes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from bisect_trt.conversion.study import like_the_engine
from bisect_trt.core.experiment import Experiment, Oracle, Outcome, Status
from bisect_trt.diagnose.checks import run_checks
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.classify.lost_digits import ruined
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.reproduce.invented import keeping_ties, without_profile
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.diagnose.reproduce.samples import worst_outputs
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.diagnose.verdict import objection
from bisect_trt.errors import InconclusiveError, first_line
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.equivalence import Equivalence, Likeness
from bisect_trt.fix.verifier.grade import Grade
from bisect_trt.fix.verifier.inputs import Input, experiment_on, inputs_near, inputs_of
from bisect_trt.fix.verifier.on_reference import DraftsOnReference
from bisect_trt.fix.verifier.reruns import Reruns
from bisect_trt.numerics.evaluation import Question, Tensors
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.session.start import Session
from bisect_trt.thresholds import STRAYING_SHARE
from bisect_trt.trial import Context, Observation, Trial, flaky
from bisect_trt.trial.expected import Strict

_NOT_THE_DRAFTS_FAULT = (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR)
_EVERY_CAST = Question(narrow=True)


class Verifier:
    """Runs drafts on the user's samples, the profiles' bounds and inputs near them.

    Where the engine can only build, the reference stands in for it, and a grade is BUILT.
    """

    def __init__(self, model: WholeModel, session: Session) -> None:
        self._model = keeping_ties(model)
        self._session, self._engines = session, session.engines
        self.equivalence = Equivalence(session)
        self._on_reference = DraftsOnReference(session)
        self._oracles: dict[Draft, Oracle] = {}
        self._ruined: set[str] = set()  # Outputs that rounding alone ruins in the original.
        self.reruns = Reruns(session)
        self._passed: dict[Draft, tuple[Grade, dict[Input, Outcome]]] = {}
        self.inputs = inputs_of(self._model)

    def begin(self, *, faulty: bool = False) -> tuple[Draft, Grade]:
        """Grades the model as it is, and adds inputs near the one that it fails on.

        If it is known to be `faulty` and passes, the fault hides in the envelope, and a draft has
        to pass strictly where the original does not.
        """
        problem = self._model.problem
        original = Draft((), problem, problem.graph, problem.config)
        self._oracles[original] = self._model.context.oracle
        grade = self.by_outputs(original)
        if grade.failed_on and grade.status not in (Status.RAN, Status.BUILT):
            setup, outcome = grade.failed_on.setup, grade.failed_on.trial.attempt()
            if other := without_profile(self._model, setup, outcome):
                self._model = other
                self.inputs = inputs_of(self._model)
                return self.begin(faulty=faulty)
        if self._model.problem.judge is None and self.inputs[0].trial.expected.low_precision:
            self._ruined = set(ruined(grade.outputs))
        if self._ruined and grade.passed:
            grade = self.by_outputs(original)
        if faulty and grade.passed and grade.status is Status.RAN:
            usual = self.inputs
            strictly = (c.trial.held_to(Strict(c.trial.outputs)) for c in usual)
            self.inputs = [
                dataclasses.replace(c, trial=t) for c, t in zip(usual, strictly, strict=True)
            ]
            grade = self.by_outputs(original)
            failed = grade.failed_on
            others = [each for each in usual if not failed or each.setup is not failed.setup]
            self.inputs = [failed, *others] if failed else others
        self.inputs += inputs_near(self._model, self.inputs[0].setup)
        return original, grade

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        asked = ((draft, experiment_on(draft, self.inputs[0])) for draft in drafts)
        self._engines.prefetch(self._engines.oracle(d.graph).job(each) for d, each in asked if each)

    def first(self, draft: Draft) -> Grade:
        """Grades the outputs on one input: that which failed last, and is likeliest to again."""
        return self._by_outputs(draft, self.inputs[:1])[0]

    def by_outputs(self, draft: Draft) -> Grade:
        """Grades the outputs on every input. Checking the stretches would take another build."""
        return self._on_every_input(draft)[0]

    def full(self, draft: Draft) -> Grade:
        """Every check on every input. No model is written that has not passed this."""
        passes = []
        if self._session.engine.gpu and self._is_converted(draft):
            passes = self._on_reference.ahead(draft, self.inputs, _EVERY_CAST)
        with self.inputs[0].trial.expected.meanwhile(then=passes):
            grade, ran = self._on_every_input(draft)
        if not grade.passed or grade.status is not Status.RAN:
            return grade
        subject = self._for_checks(list(ran), self._own_nodes(draft, ran))
        if (against := objection(run_checks(subject))) is None:
            self._passed[draft] = grade, _steady_outcomes(ran)
            return grade
        failed_on = ran[against.run] if against.run else self.inputs[0]
        return dataclasses.replace(grade, objection=_first_sentence(against), failed_on=failed_on)

    def as_saved(self, saved: Draft, draft: Draft) -> Grade:
        """For the file of a draft that has passed. It is built, and run on every input.

        The other checks see only the nodes and weights, which are the draft's. They are made again
        unless the file's engine gives what the draft's gave, but for the order of its sums.
        """
        if draft not in self._passed or saved.config != draft.config or self.reruns.expects_a_race:
            return self.full(saved)
        passed, before = self._passed[draft]
        grade, ran = self._by_outputs(saved, list(self.inputs))
        if not grade.passed:
            return grade
        now = _steady_outcomes(ran)
        if before.keys() == now.keys() == set(self.inputs):
            if all(_as_good_as_same(each.trial, before[each], now[each]) for each in now):
                return passed
        return self.full(saved)

    def likeness(self, draft: Draft) -> Likeness:
        """Compares a draft with the original on the reference, more closely than an engine can.

        It uses the input that failed last, unless that showed a race. A race says nothing of the
        values, and may need an input that is slow on the reference.
        """
        each = min(self.inputs, key=self.reruns.raced.__contains__)
        return self.equivalence(draft.problem.graph, each.trial)

    def latency(self, draft: Draft, *, as_deployed: bool = False) -> float | None:
        """`as_deployed` is at the profile's opt, with the kernels that the engine settles on."""
        specialized = [each for each in self.inputs if each.setup.specialized and as_deployed]
        experiment = experiment_on(draft, (specialized or self.inputs)[0])
        if experiment is None or self._engines.engine.info.cannot_run:
            return None
        return self._oracle(draft)(dataclasses.replace(experiment, timed=True)).latency

    def timing_cache(self, draft: Draft) -> str:
        experiment = experiment_on(draft, self.inputs[0])
        kept = experiment and dataclasses.replace(experiment, keeps_cache=True)
        return self._oracle(draft)(kept).timing_cache if kept else ""

    def outputs(self, draft: Draft, *, simulated: bool = False) -> dict[int, Tensors]:
        """What a draft that has passed gives, by the position of each of the user's samples."""
        samples, found = self._model.problem.samples, {}
        for each in (each for each in self.inputs if each.given):
            position = next(i for i, sample in enumerate(samples) if sample is each.setup.sample)
            if tensors := self.tensors(draft, each, simulated=simulated):
                found[position] = tensors
        return found

    def tensors(self, draft: Draft, each: Input, *, simulated: bool) -> Tensors:
        """A draft's outputs, unjudged. There are none if it cannot take the input."""
        if simulated:
            return self._on_reference(draft, each, self._like_the_engine).tensors
        if (experiment := experiment_on(draft, each)) is None:
            return {}
        if not each.given:  # As a repeat it stays out of the journal, which hundreds would fill.
            experiment = dataclasses.replace(experiment, runs=2)
        return self._oracle(draft)(experiment).tensors

    def _on_every_input(self, draft: Draft) -> tuple[Grade, dict[ModelRun, Input]]:
        grade, ran = self._by_outputs(draft, list(self.inputs))
        if grade.passed and (unlike := self.likeness(draft).objection):
            return Grade(grade.status, unlike, self.inputs[0]), ran
        if grade.passed and grade.status is Status.RAN and self._is_converted(draft):
            return self._with_every_cast(draft, grade, ran), ran
        return grade, ran

    def _is_converted(self, draft: Draft) -> bool:
        is_low = self.inputs[0].trial.expected.low_precision
        return is_low and draft.graph is not draft.problem.graph

    def _with_every_cast(self, draft: Draft, grade: Grade, ran: Mapping[ModelRun, Input]) -> Grade:
        """Grades a converted model on the reference too, with no Cast skipped.

        Another build may keep a Cast that this one skipped. An engine on the CPU skips so many that
        its own error would mislead, so there the reference's error is reported as well.
        """
        evidence = list(ran)
        for each in ran.values():
            held, run = self._graded_on_reference(draft, each, _EVERY_CAST)
            if not held.passed:
                self.inputs.insert(0, self.inputs.pop(self.inputs.index(each)))
                said = f"with every Cast honoured, {held.objection}"
                return dataclasses.replace(held, status=Status.RAN, objection=said, failed_on=each)
            if run and not each.trial.engine.gpu:
                evidence.append(run)
        return dataclasses.replace(grade, outputs=worst_outputs(evidence))

    def _by_outputs(
        self, draft: Draft, inputs: Sequence[Input]
    ) -> tuple[Grade, dict[ModelRun, Input]]:
        """Stops at the first input that the draft does not pass. Also gives those that it ran."""
        passed: dict[ModelRun, Input] = {}
        status, listener = Status.BUILT, self._model.listener
        for each in inputs:
            experiment = experiment_on(draft, each)
            if experiment is None and not each.given:
                continue
            listener.saw("")
            grade, run = self._on_one_input(draft, each, experiment)
            listener.saw(grade.objection or ("right" if grade.status is Status.RAN else ""))
            if run and not grade.passed and _is_our_near_tie(each, run):
                continue
            if not grade.passed:
                if run and run.apart:
                    self.reruns.saw_runs_differ(each)
                self.inputs.insert(0, self.inputs.pop(self.inputs.index(each)))
                return dataclasses.replace(grade, failed_on=each), passed
            if run:
                status, passed[run] = grade.status, each
        covers = tuple(each.setup.sample.label for each in passed.values())
        return Grade(status, outputs=worst_outputs(list(passed)), covers=covers), passed

    def _on_one_input(
        self, draft: Draft, each: Input, experiment: Experiment | None
    ) -> tuple[Grade, ModelRun | None]:
        if experiment is None:
            return Grade(Status.BUILT, f"its profile leaves out {each.setup.sample.label}"), None
        outcomes = self.reruns.distinct_outcomes(
            self._oracle(draft), each.trial, experiment, self.inputs[0]
        )
        with each.trial.expected.meanwhile():
            first = next(outcomes)
        if first.status is Status.BUILT:
            return self._without_running(draft, each)
        for run in self._judged_runs(draft, each, first, outcomes):
            grade = self._graded(run)
            if not grade.passed:
                break
        return grade, run

    def _judged_runs(
        self, draft: Draft, each: Input, first: Outcome, others: Iterator[Outcome]
    ) -> Iterator[ModelRun]:
        """Judges each different result. If runs differ, a large model needs no envelope.

        The original's first run is known from the diagnosis, and a second would need a new build.
        """
        is_original = not draft.plan and draft.graph is each.trial.graph
        is_known = is_original and not self.reruns.expects_a_race
        if each.trial.expected.cheap or first.failed or is_known:
            yield self._judged(each, first)
        later = []
        for other in others:
            later.append(other)
            if apart := self.reruns.differences(each.trial, first, other):
                unjudged = Observation(other, other.tensors, {}, Symptom({}))
                yield ModelRun(self._model, each.setup, each.trial, unjudged, apart=apart)
        for outcome in (*later, first):
            yield dataclasses.replace(self._judged(each, outcome), runs_alike=not later)

    def _judged(self, each: Input, outcome: Outcome) -> ModelRun:
        if outcome.status in _NOT_THE_DRAFTS_FAULT:
            raise InconclusiveError(f"The engine gave no answer: {first_line(outcome.message)}.")
        observation = each.trial.judge(outcome)
        if outcome.status is Status.RAN and not observation.comparisons:
            raise InconclusiveError("No output of the model is a tensor, so no fix can be checked.")
        criterion = self._model.by_criterion(each.trial, observation)
        return ModelRun(self._model, each.setup, each.trial, observation, criterion=criterion)

    def _graded(self, run: ModelRun) -> Grade:
        outcome, outputs = run.observation.outcome, run.apart or run.observation.comparisons
        if outcome.failed:
            named = frozenset(outcome.named_nodes)
            return Grade(outcome.status, outcome.status.value, named=named)
        against = objection(run_checks(self._for_checks([run])))
        said = _first_sentence(against) if against else ""
        return Grade(outcome.status, said, outputs=outputs, runs_differ=bool(run.apart))

    def _without_running(self, draft: Draft, each: Input) -> tuple[Grade, ModelRun | None]:
        """The reference stands in for the engine. Nodes keep their types, so an overflow shows."""
        if draft.graph is each.trial.graph:
            return Grade(Status.BUILT), None
        if unlike := self.equivalence(draft.problem.graph, each.trial).objection:
            return Grade(Status.BUILT, unlike), None
        is_low = each.trial.expected.low_precision
        question = self._like_the_engine if is_low else _EVERY_CAST
        return self._graded_on_reference(draft, each, question)

    def _graded_on_reference(
        self, draft: Draft, each: Input, question: Question
    ) -> tuple[Grade, ModelRun | None]:
        held = self._on_reference(draft, each, question)
        if held.gaps:
            return Grade(Status.BUILT, f"the reference cannot run {listing(held.gaps)}"), None
        run = self._judged(each, Outcome(Status.RAN, held.tensors))
        return dataclasses.replace(self._graded(run), status=Status.BUILT), run

    @functools.cached_property
    def _like_the_engine(self) -> Question:
        context, config = self._model.context, self._model.problem.config
        return like_the_engine(context.engine, context.rounding(context.graph, config))

    def _for_checks(
        self,
        runs: Sequence[ModelRun],
        own_nodes: Callable[[ModelRun], ModelRun] | None = None,
    ) -> Subject:
        return Subject(Origin.FIXED_MODEL, self._model, runs, own_nodes, ruined=self._ruined)

    def _own_nodes(
        self, draft: Draft, inputs: Mapping[ModelRun, Input]
    ) -> Callable[[ModelRun], ModelRun]:
        @functools.cache
        def context() -> Context:
            own = self._session.context(draft.graph, self._model.listener)
            return dataclasses.replace(own, oracle=self._oracle(draft))

        def as_its_own_trial(run: ModelRun) -> ModelRun:
            experiment = experiment_on(draft, inputs[run])
            assert experiment is not None  # The draft has run on this input.
            return dataclasses.replace(run, trial=Trial(context(), experiment))

        return as_its_own_trial

    def _oracle(self, draft: Draft) -> Oracle:
        if draft not in self._oracles:
            self._oracles[draft] = self._engines.oracle(draft.graph)
        return self._oracles[draft]


def _steady_outcomes(ran: Mapping[ModelRun, Input]) -> dict[Input, Outcome]:
    return {each: run.observation.outcome for run, each in ran.items() if run.runs_alike}


def _as_good_as_same(trial: Trial, one: Outcome, other: Outcome) -> bool:
    if one.tensors.keys() != other.tensors.keys():
        return False
    apart = flaky.differences(trial, one.tensors, other.tensors)
    return all(found.right and found.excess < STRAYING_SHARE for found in apart.values())


def _is_our_near_tie(each: Input, run: ModelRun) -> bool:
    """Whether a perturbed input is merely beyond judging. In 16 bits that may be an overflow."""
    if not each.perturbed or each.trial.expected.low_precision:
        return False
    return bool(run.unjudged) and not run.observation.symptom


def _first_sentence(against: CheckResult) -> str:
    return against.reason.partition(". ")[0].removesuffix(".")
