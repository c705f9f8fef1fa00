"""What is said of tactics: the finding of a bad one, and how two engines' layers differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bisect_trt.diagnose.classify.tactic import BadTactic
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.explain.describe import Words, lacking, listing
from bisect_trt.diagnose.prove import Standing
from bisect_trt.findings import Evidence, Finding
from bisect_trt.report.text import counted

GOOD_CACHE = (
    "`bisect-trt fix` writes a timing cache that builds a right engine. "
    "`--bundle DIR` writes a bug report, with the bad one."
)


def _bad_tactic(fault: BadTactic, finding: Finding) -> Finding:
    builds, title, outcome = fault.builds, fault.trial.engine.title, fault.builds.seen.outcome
    when = "with your timing cache" if builds.users_cache else "in some builds"
    if not builds.users_cache and (rate := builds.rate):
        when = f"in {rate.wrong} of {counted(rate.trials, 'build')}"
    finding = replace(
        finding,
        cause="timing cache" * builds.users_cache,
        evidence=tuple(_evidence(fault)),
        next_step=GOOD_CACHE,
    )
    if builds.rate is None:
        leave_out = f"Leave out your timing cache: {_fresh(builds.right)} right without it."
        finding = replace(finding, next_step=f"{leave_out} {GOOD_CACHE}")
    if fault.refused:
        nodes = listing(node.name for node in finding.nodes)
        summary = f"{title} cannot {outcome.stage} {nodes} {when}."
        return replace(finding, summary=summary, message=outcome.said)
    if fault.alone is None or fault.proof is None:
        effect = f"cannot {outcome.stage} the model" if outcome.failed else "gets the model wrong"
        count = len(fault.tactics)
        suspects = f"{count} layers have a tactic" if count > 1 else "One layer has a tactic"
        suspects = f"{suspects} that no right build has" if count else "No layer shows why"
        summary = f"{title} {effect} {when}. {suspects}."
        return replace(finding, summary=summary, message=outcome.said * outcome.failed)

    target, wrong = next(iter(fault.alone.symptom.wrong.items()))
    names = list(dict.fromkeys(pick.layer.tactic for pick in fault.tactics))
    layers = list(dict.fromkeys(pick.layer.name for pick in fault.tactics))
    where = f"{len(layers)} layers, the first being {layers[0]}" if layers[1:] else layers[0]
    tactics = f"tactics {listing(names)} are" if names[1:] else f"tactic {names[0]} is"
    more = "With these layers put right the outputs are still wrong, so others may have it too."
    return replace(
        describe.with_elements(finding, target, wrong),
        summary=f"The {tactics} wrong for {where}. {title} picks that {when}.",
        affected_outputs=fault.proof.affected,
        output_errors=describe.measurements(fault.alone.comparisons),
        remarks=(more,) * bool(fault.proof.remaining),
    )


def _fresh(count: int) -> str:
    return f"{count} fresh builds are" if count > 1 else "a fresh build is"


def _evidence(fault: BadTactic) -> Iterator[Evidence]:
    follows = "built from the bad timing cache it is bad again, and from a good one it is right"
    yield Evidence("follows_the_cache", True, follows)
    if fault.tactics:
        right = f"{_fresh(fault.builds.right)} right, with other tactics there"
        yield Evidence("right_builds_differ", True, right)
    if fault.refused:
        control = ", and works with the good cache" * fault.proven
        yield Evidence("cut_fails", True, f"cut out, it fails with the same error{control}")
        uncured = "cut out and built from the good cache, it is not right either"
        yield from lacking("good_cache_cures", uncured, not fault.proven)
        return
    if fault.proof is None:
        yield Evidence("cut_fails", False, "cut out, no layer was shown to cause it")
        return
    yield Evidence(
        "cut_fails", True, "cut out, it is wrong with that tactic and right with another"
    )
    back = "its wrong values, given to the reference, make the same outputs wrong"
    yield Evidence("wrong_values_reproduce", True, back)
    cure = "with right values there, that error leaves the outputs"
    no_cure = "with right values there, no build shows a cure"
    cured = fault.proof.standing is Standing.CAUSE
    yield Evidence("right_values_cure", cured, cure if cured else no_cure)
    yield from describe.near_noise(cured and not fault.proven)


WORDS: Words = {BadTactic: _bad_tactic}
