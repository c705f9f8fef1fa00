"""Finds the first tensor that differs from the framework's value for it.

A tensor's own name says which value is its. A module's path does not: the exporter may have folded
the module into another, and it may be called twice. So a value counts as a tensor's only if the two
agree, or if later tensors agree once that value is put in the tensor's place.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from bisect_trt.diagnose.locate.framework import FrameworkValues, ValueMismatch, same_value
from bisect_trt.inputs.recorded import module_value
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.likeness import nearest
from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import NOTABLE_ERROR, SPLICE_GAIN

_MOST_SPLICES = 64  # Each is a pass of the reference over the next few layers.
_NODES_AFTER_A_SPLICE = 300  # A transformer's layer with its shape arithmetic has about 150.
_VALUES_A_TENSOR = 4
_MOST_SKIPS = 8  # Each costs a pass too.


class ExportSearch:
    """Looks for the place where an export first parts from the framework's values."""

    def __init__(self, theirs: FrameworkValues) -> None:
        self._theirs = theirs
        self.trial, self.graph = theirs.trial, theirs.graph
        self._modules, self._values = theirs.modules, theirs.values

    def nodes_before(self, tensor: str, error: float) -> frozenset[int]:
        """The nodes between a tensor and earlier ones that agree, or cannot be off by `error`."""
        graph, stops = self.graph, self._theirs.agreeing.keys() - {tensor}
        nodes = graph.ancestors([tensor], stops, by_value=True)
        read = graph.read_by(nodes - self._cleared)
        skips = [name for name in read if graph.producer.get(name) in nodes & self._cleared]
        stops |= {name for name in skips[:_MOST_SKIPS] if self._would_show(name, error)}
        nodes = graph.ancestors([tensor], stops, by_value=True) - graph.literals
        # TorchScript hands a shared weight on through an Identity.
        aliases = {
            i for i in nodes & self.graph.derived if self.graph.nodes[i].op_type == "Identity"
        }
        return frozenset(nodes - aliases or nodes)

    def first_difference(self) -> ValueMismatch | None:
        wrong = self._theirs.stretches().wrong if self._theirs.named else []
        wrong = sorted(
            set(wrong).intersection(self._theirs.named), key=self.graph.producer.__getitem__
        )
        leads = list(itertools.islice(self._leads(wrong[:1]), _MOST_SPLICES))
        for lead in leads:
            if confirmed := self._confirmed(lead):
                return confirmed
        open_leads = (
            each for each in leads if self.graph.producer.get(each.tensor) not in self._cleared
        )
        if by_path := next(filter(self._leaves_its_module, open_leads), None):
            if not any(
                same_value(self._values[by_path.key], self._values[end]) for end in wrong[:1]
            ):
                return by_path
        return ValueMismatch(wrong[0], wrong[0], certain=True) if wrong else None

    @functools.cached_property
    def _cleared(self) -> set[int]:
        """The nodes behind floats that agree. That is only a hint: a softmax can hide much."""
        floats = [
            name for name, key in self._theirs.agreeing.items() if is_float(self._values[key].dtype)
        ]
        return self.graph.ancestors(floats, by_value=True)

    def _leads(self, wrong: list[str]) -> Iterator[ValueMismatch]:
        """Pairs of a tensor and a value that may be its own, in the graph's order.

        Before a `wrong` tensor, one that agrees is offered too, since the export may lack the step
        that should follow it.
        """
        graph, facts = self.graph, self.trial.expected.facts
        if wrong:
            suspects = graph.ancestors(wrong, self._theirs.agreeing, by_value=True) - graph.literals
            read = graph.read_by(suspects)
            tensors = [
                name for name in read if name in self._theirs.agreeing or name in graph.inputs
            ]
            tensors += [name for name in graph.written_by(suspects) if name in self._theirs.made]
        else:  # A label, or a small weight, can keep a mistake from the outputs.
            tensors = [name for name in self._theirs.made if name not in self._theirs.agreeing]
            shapes = {self._values[key].shape for key in self._theirs.unmatched}
            tensors = [name for name in tensors if facts[name].shape in shapes]
        tensors = [
            name
            for name in tensors
            if name in self._theirs.agreeing or name not in self._theirs.named
        ]
        for name in sorted(tensors, key=lambda name: graph.producer.get(name, -1)):
            keys = self._values_for(name) if name in facts else iter(())
            if not wrong:
                keys = (key for key in keys if self._is_likely(key, name))
            for key in itertools.islice(keys, _VALUES_A_TENSOR):
                yield ValueMismatch(name, key, certain=False)

    def _is_likely(self, key: str, tensor: str) -> bool:
        """Whether more than its shape suggests that a value belongs to this tensor."""
        is_its = self._theirs.most_alike.get(tensor) == key or self._is_at_its_module(key, tensor)
        return is_its and key in self._theirs.unmatched

    def _values_for(self, tensor: str) -> Iterator[str]:
        """The keys of values that may be this tensor's.

        They are those of its own module, and of any module that ran at that point and left no
        nodes.
        """
        graph, fact = self.graph, self.trial.expected.facts[tensor]
        before = graph.written_by(graph.ancestors([tensor], by_value=True))
        orders = (
            self._theirs.order[self._theirs.agreeing[name]]
            for name in before
            if name in self._theirs.agreeing
        )
        since, unmatched = max(orders, default=0), set(self._theirs.unmatched)
        agrees = tensor in self._theirs.agreeing or tensor in graph.inputs
        is_cleared = not agrees and graph.producer[tensor] in self._cleared
        for key, value in self._theirs.unnamed.items():
            is_later, is_new = self._theirs.order[key] >= since, key in unmatched
            if is_float(value.dtype) != ("float" in fact.dtype) or self._is_anothers(key, tensor):
                continue
            nodes = self._modules.nodes(module_value(key).path)
            is_own = self._is_at_its_module(key, tensor)
            if self._theirs.most_alike.get(tensor) == key and not agrees:
                yield key
            elif is_own and not agrees:
                is_end = self._leaves_its_module(ValueMismatch(tensor, key, certain=False))
                fits = value.shape == fact.shape or (is_end and value.ndim == len(fact.shape))
                if fits and (is_new or (is_later and not is_cleared)):
                    yield key
            elif (is_own or not nodes) and value.shape == fact.shape and is_later and is_new:
                yield key

    def _is_at_its_module(self, key: str, tensor: str) -> bool:
        place = module_value(key)
        nodes = self._modules.nodes(place.path)
        if place.argument:
            return not nodes.isdisjoint(self.graph.consumers.get(tensor, ()))
        return self.graph.producer.get(tensor) in nodes

    def _is_anothers(self, key: str, tensor: str) -> bool:
        """The value is much like another tensor that differs, as that of another call may be."""
        return tensor not in self._theirs.agreeing and tensor not in self._likes.get(key, [tensor])

    @functools.cached_property
    def _likes(self) -> dict[str, set[str]]:
        """By key: the tensors that are most like a value, or a copy of it, and do not agree."""
        theirs = self._theirs
        likes: dict[str, set[str]] = {}
        for name in theirs.most_alike.keys() - theirs.agreeing.keys():
            for key in theirs.unmatched:
                if same_value(theirs.values[key], theirs.values[theirs.most_alike[name]]):
                    likes.setdefault(key, set()).add(name)
        return likes

    def _leaves_its_module(self, lead: ValueMismatch) -> bool:
        place = module_value(lead.key)
        nodes = self._modules.nodes(place.path)
        if place.argument or self.graph.producer.get(lead.tensor) not in nodes:
            return False
        if lead.tensor in self._theirs.agreeing:
            return False
        return not nodes.issuperset(self.graph.consumers.get(lead.tensor, ()))

    def _confirmed(self, lead: ValueMismatch) -> ValueMismatch | None:
        """The lead as a certain mismatch, if later tensors agree once its value is spliced in."""
        value, expected = self._values[lead.key], self.trial.expected
        after = self._after(lead.tensor, value)
        # A value that some tensor has already could come up again by chance, as beside zeros.
        unmatched = {key: self._values[key] for key in self._theirs.unmatched}
        pairs = nearest(unmatched, after) | {n: n for n in self._theirs.named if n in after}
        theirs = {
            n: self._values[pairs[n]]
            for n in after
            if n in pairs and n not in self._theirs.agreeing
        }
        end, gained = lead.tensor, False
        for name, old in expected.judge(theirs, thorough=False).items():
            right = theirs[name]
            new = expected.between(name, right, after[name], old.noise)
            if not new.right or new.error * SPLICE_GAIN >= old.error:
                continue
            if same_value(right, value):
                end = name  # Such as a Relu's own result, which passes through it again.
            # A Reshape or a Transpose would pass any value on, and so shows nothing.
            gained |= name in self._theirs.named or not _same_elements(right, value)
        return ValueMismatch(end, lead.key, certain=True) if gained else None

    def _would_show(self, tensor: str, error: float) -> bool:
        """Whether a tensor that agrees would not, if this one were that far off."""
        right = self.trial.expected.values([tensor]).get(tensor)
        if right is None or not is_float(right.dtype):
            return False
        signs = np.random.default_rng(0).choice([-1.0, 1.0], right.shape)
        after = self._after(tensor, np.asarray(right * (1 + min(error, NOTABLE_ERROR) * signs)))
        moved = {name: value for name, value in after.items() if name in self._theirs.agreeing}
        return any(
            found.wrong for found in self.trial.expected.judge(moved, thorough=False).values()
        )

    def _after(self, tensor: str, value: np.ndarray) -> Mapping[str, np.ndarray]:
        """What the next nodes give with this value for the tensor."""
        graph, expected = self.graph, self.trial.expected
        below = graph.descendants(graph.consumers.get(tensor, ())) & self.trial.nodes
        nodes = sorted(below)[:_NODES_AFTER_A_SPLICE]
        made = graph.written_by(nodes)
        read = set(graph.read_by(nodes)) - set(made)
        start = expected.values(name for name in read if name in graph.producer)
        start[tensor] = self.trial.as_fed(tensor, value)
        found = expected.ask(made, Question(), start).tensors
        return {name: found[name] for name in made if name in found}


def _same_elements(one: np.ndarray, other: np.ndarray) -> bool:
    return one.size == other.size and np.array_equal(np.sort(one, None), np.sort(other, None))
