"""Which nodes a PyTorch module became, going by the names and metadata that its exporter left."""

from __future__ import annotations

import functools
import re
from collections import defaultdict

from bisect_trt.graph.index import Graph
from bisect_trt.graph.source import module_of

_MOST_SPELLINGS = 16


class Modules:
    """A lead and no more: an exporter may fold a module's nodes into another's."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def nodes(self, path: str) -> frozenset[int]:
        """Of all its calls, and with those of its submodules."""
        return frozenset(self._by_path.get(path, ()))

    @functools.cached_property
    def _by_path(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = defaultdict(set)
        for index, node in enumerate(self._graph.nodes):
            paths = [""]
            for part in filter(None, module_of(node).split(".")):
                # TorchScript calls the second use of `act` `act_1`, which may also be a real name.
                spellings = {part, re.sub(r"_\d+$", "", part)}
                paths = [f"{path}.{each}".lstrip(".") for path in paths for each in spellings]
                paths = sorted(paths, key=len)[-_MOST_SPELLINGS:]
                for path in paths:
                    found[path].add(index)
        return found
