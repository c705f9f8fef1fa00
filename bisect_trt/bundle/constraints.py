"""Carries the user's layer constraints over to a reproducer, whose nodes may have other names."""

from __future__ import annotations

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.worker.builder_settings import pairs, pattern_for
from bisect_trt.graph.index import Graph
from bisect_trt.trial import Trial


def config_for(graph: Graph, source: Trial, *, as_file: bool) -> BuildConfig:
    """It names only the nodes of `graph`, so nothing of the rest of the model is given away."""
    config = source.experiment.config.but(interface_types=())  # The model has them as Casts.
    order = sorted(source.nodes, key=source.graph.file_index.__getitem__ if as_file else None)
    names = {
        node.name: source.graph.nodes[index].name
        for node, index in zip(graph.model.graph.node, order, strict=False)
    }
    for setting in ("layer_precisions", "layer_output_types"):
        types = pairs(config.flat()[setting])
        own = {"*": types["*"]} if "*" in types else {}
        for name, before in names.items():
            pattern = pattern_for(types, before)
            if pattern is None or pattern == "*":
                continue
            as_asked = pattern == before or setting == "layer_precisions"
            own[name] = types[pattern] if as_asked else types.get("*", "fp32")
        if types:
            config = config.but(**{setting: ",".join(map(":".join, own.items())) or None})
    return config.but(pinned=tuple(name for name in names if names[name] in config.pinned))
