"""ONNX Runtime's sum of BERT's three embeddings, its layer normalisation and the mask's length."""

from __future__ import annotations

from bisect_trt.fix.rewrites._normalise import over_last_axis
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import INT32, count_to, filled, operand, optional

OP_TYPES = ("EmbedLayerNormalization",)
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> list[str]:
    site.require_only("epsilon", "mask_index_type")
    tokens, words, mask = operand(site, 0), operand(site, 2), optional(site, 7)
    positions = optional(site, 8) or count_to(site, tokens.size(1))
    parts = [words.gather(tokens), operand(site, 3).gather(positions)]
    if segments := optional(site, 1):
        parts.append(operand(site, 4).gather(segments))
    with site.in_float32():
        total = sum((part.widened() for part in parts[1:]), parts[0].widened())
        y = over_last_axis(total, operand(site, 5), optional(site, 6))
    if mask is None:
        lengths = filled(tokens.cast(INT32), 0, tokens.size(0))
    else:
        lengths = mask.equals(1).cast(INT32).reduce("Sum", 1)
    return [y.cast(words.element).name, lengths.name, total.cast(words.element).name]
