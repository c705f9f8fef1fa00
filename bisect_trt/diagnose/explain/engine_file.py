"""How the layers of the user's engine file differ from those of our rebuild."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.core.experiment import Layer
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.locate.layers import LayerDifference, differences


def layer_notes(theirs: Sequence[Layer], ours: Sequence[Layer]) -> Iterator[str]:
    if not (theirs and ours):
        return
    found = list(differences(theirs, ours))
    detailed = all(any(layer.tactic for layer in layers) for layers in (theirs, ours))
    if not found:
        same = "layers and tactics" if detailed else "layers"
        yield f"Your engine file has the same {same} as our rebuild."
    if not any(layer.tactic for layer in theirs):
        yield "Your engine file names no tactics: build it with --profilingVerbosity=detailed."
    yield from map(_sentence, found)


def _sentence(difference: LayerDifference) -> str:
    theirs, ours = difference.one, difference.other
    name = (theirs or ours)[0].name
    if not (theirs and ours):
        return f"Only {'your engine file' if theirs else 'our rebuild'} has the layer {name}."
    yours, own = [_tactic(layer) for layer in theirs], [_tactic(layer) for layer in ours]
    if [layer.formats for layer in theirs] != [layer.formats for layer in ours]:
        yours = [f"{_tactic(layer)} giving {layer.formats}" for layer in theirs]
        own = [f"{_tactic(layer)} giving {layer.formats}" for layer in ours]
    return f"For {name} your engine file has {listing(yours)}, and our rebuild has {listing(own)}."


def _tactic(layer: Layer) -> str:
    return layer.tactic or "no tactic"
