"""What is said of tactics: the finding of a bad one, and how two engines' layers differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bisect_trt.core.findings import Evidence, Finding
from bisect_trt.diagnose.classify.tactic import BadTactic
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import NEAR_NOISE, confirmed, lacking
from bisect_trt.diagnose.prove import Standing
from bisect_trt.report.text import counted

GOOD_CACHE = (
    "`bisect-trt fix` writes a timing cache that builds a right engine. "
    "`--bundle DIR` writes a bug report, with the bad one."
)


def _bad_tactic(fault: BadTactic, finding: Finding) -> Finding:
    builds, title, outcome = fault.builds, fault.trial.engine.title, fault.builds.observed.outcome
    when = "with your timing cache" if builds.users_cache else "in some builds"
    if not builds.users_cache and (rate := builds.rate):
        when = f"in {rate.wrong} of {counted(rate.trials, 'build')}"
    finding = replace(
        finding,
        cause="timing cache" if builds.users_cache else "",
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
        if count > 1:
            suspects = f"{count} layers have a tactic that no right build has"
        elif count == 1:
            suspects = "One layer has a tactic that no right build has"
        else:
            suspects = "No layer shows why"
        summary = f"{title} {effect} {when}. {suspects}."
        return replace(finding, summary=summary, message=outcome.said if outcome.failed else "")

    target, wrong = next(iter(fault.alone.symptom.wrong.items()))
    names = list(dict.fromkeys(pick.layer.tactic for pick in fault.tactics))
    layers = list(dict.fromkeys(pick.layer.name for pick in fault.tactics))
    where = f"{len(layers)} layers, the first being {layers[0]}" if len(layers) > 1 else layers[0]
    tactics = f"tactics {listing(names)} are" if len(names) > 1 else f"tactic {names[0]} is"
    more = "With these layers put right the outputs are still wrong, so others may have it too."
    return replace(
        describe.with_elements(finding, target, wrong),
        summary=f"The {tactics} wrong for {where}. {title} picks that {when}.",
        affected_outputs=fault.proof.affected,
        output_errors=describe.measurements(fault.alone.comparisons),
        remarks=(more,) if fault.proof.remaining else (),
    )


def _fresh(count: int) -> str:
    return f"{count} fresh builds are" if count > 1 else "a fresh build is"


def _evidence(fault: BadTactic) -> Iterator[Evidence]:
    follows = "built from the bad timing cache it is bad again, and from a good one it is right"
    yield confirmed("follows_the_cache", follows)
    if fault.tactics:
        right = f"{_fresh(fault.builds.right)} right, with other tactics there"
        yield confirmed("right_builds_differ", right)
    if fault.refused and fault.proven:
        both = "built alone, it fails with the same error, and works with the good cache"
        yield confirmed("cut_fails", both)
    elif fault.refused:
        yield confirmed("cut_fails", "built alone, it fails with the same error")
        yield lacking("good_cache_cures", "built alone from the good cache, it is not right either")
    elif fault.proof is None:
        yield lacking("cut_fails", "built alone, no layer was shown to cause it")
    else:
        alone = "built alone, it is wrong with that tactic and right with another"
        yield confirmed("cut_fails", alone)
        back = "its wrong values, given to the reference, make the same outputs wrong"
        yield confirmed("wrong_values_reproduce", back)
        if fault.proof.standing is not Standing.CAUSE:
            yield lacking("right_values_cure", "with its result corrected, no build shows a cure")
            return
        cure = "with its result corrected, that error leaves the outputs"
        yield confirmed("right_values_cure", cure)
        if not fault.proven:
            yield NEAR_NOISE


WORDS: Words = {BadTactic: _bad_tactic}
