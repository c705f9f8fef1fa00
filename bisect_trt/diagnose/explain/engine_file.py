"""How the layers of the user's engine file differ from those of our rebuild."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.locate.layers import Difference, differences
from bisect_trt.experiment import Layer


def layer_notes(theirs: Sequence[Layer], ours: Sequence[Layer]) -> Iterator[str]:
    if not (theirs and ours):
        return
    found = list(differences(theirs, ours))
    detailed = all(any(layer.tactic for layer in layers) for layers in (theirs, ours))
    if not found:
        yield f"Your engine file has the same layers{' and tactics' * detailed} as our rebuild."
    if not any(layer.tactic for layer in theirs):
        yield "Your engine file tells no tactics: build it with --profilingVerbosity=detailed."
    yield from map(_sentence, found)


def _sentence(difference: Difference) -> str:
    theirs, ours = difference.one, difference.other
    name = (theirs or ours)[0].name
    if not (theirs and ours):
        return f"Only {'your engine file' if theirs else 'our rebuild'} has the layer {name}."
    formats = [layer.formats for layer in theirs] != [layer.formats for layer in ours]
    yours, own = (
        listing(
            f"{layer.tactic or 'no tactic'}{f' giving {layer.formats}' * formats}" for layer in g
        )
        for g in (theirs, ours)
    )
    return f"For {name} your engine file has {yours}, and our rebuild has {own}."
