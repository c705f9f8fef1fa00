"""Tactics: how timing picks one, and how a timing cache or an algorithm selector overrules it."""

import hashlib
import json
import math
import types
from dataclasses import dataclass

from ._enums import BuilderFlag, MemoryPoolType, TacticSource
from ._logger import ILogger, Refusal
from ._release import EDITABLE_CACHE, VERSION, WEAK_TYPING, Bound, field

__all__ = ["IHostMemory", "ITimingCache"]
__all__ += ["TimingCacheKey", "TimingCacheValue"] * EDITABLE_CACHE
__all__ += ["IAlgorithm", "IAlgorithmContext", "IAlgorithmSelector"] * WEAK_TYPING
__all__ += ["IAlgorithmIOInfo"] * WEAK_TYPING

_NO_TACTIC = 2**64 - 1


@dataclass(frozen=True)
class Tactic:
    name: str
    hash: int
    source: str = ""  # It is offered only while this tactic source is on.
    workspace: int = 0


# A convolution or matrix product has these to choose from. Any other layer has the first alone.
TACTICS = (
    Tactic("plain", 0x1A),
    Tactic("tiled", 0x2B, "EDGE_MASK_CONVOLUTIONS"),
    Tactic("split", 0x3C, "JIT_CONVOLUTIONS", workspace=16 << 20),
    Tactic("cublas", 0x4D, "CUBLAS"),
)


class IHostMemory(Bound, bytes):
    nbytes = property(len)


class TimingCacheKey(str):
    @staticmethod
    def parse(text):
        return TimingCacheKey(text)


@dataclass
class TimingCacheValue:
    tacticHash: int
    timingMSec: float


class ITimingCache(Bound):
    def __init__(self, blob):
        """Raises ValueError for bytes that are no timing cache."""
        self._made_by, self._entries = json.loads(bytes(blob)) if len(blob) else (VERSION, {})

    def serialize(self):
        return IHostMemory(json.dumps([self._made_by, self._entries]).encode())

    def combine(self, input_cache, ignore_mismatch):
        if input_cache._made_by == self._made_by:
            self._entries = input_cache._entries | self._entries
        return input_cache._made_by == self._made_by

    def reset(self):
        self._entries = {}
        return True

    if EDITABLE_CACHE:

        def queryKeys(self):
            return list(map(TimingCacheKey, self._entries))

        def query(self, key):
            return TimingCacheValue(*self._entries.get(key, (_NO_TACTIC, -1.0)))

        def update(self, key, value):
            if key not in self._entries or value.tacticHash == _NO_TACTIC or value.timingMSec < 0:
                return False
            self._entries[key] = (value.tacticHash, value.timingMSec)
            if math.isnan(value.timingMSec):
                del self._entries[key]
            return True


class IAlgorithmSelector:
    def select_algorithms(self, context, choices):
        return list(range(len(choices)))

    def report_algorithms(self, contexts, choices):
        pass


class IAlgorithmContext(Bound):
    name, num_inputs, num_outputs = field("_name"), field("_inputs"), field("_outputs")

    def __init__(self, name, inputs, outputs):
        self._name, self._inputs, self._outputs = name, inputs, outputs


class IAlgorithmIOInfo(Bound):
    dtype, strides, vectorized_dim, components_per_element = None, (), -1, 1


class IAlgorithm(Bound):
    algorithm_variant = timing_msec = workspace_size = None

    def __init__(self, tactic, milliseconds, tensors):
        self.algorithm_variant = types.SimpleNamespace(implementation=1, tactic=tactic.hash)
        self.timing_msec, self.workspace_size = milliseconds, tactic.workspace
        self._tensors = tensors

    def get_algorithm_io_info(self, index):
        info = IAlgorithmIOInfo()
        info.dtype = self._tensors[index].dtype
        return info


class Tuner:
    """Picks the tactics of one build, in which the tactic named `fastest` times best."""

    def __init__(self, config, logger, fastest):
        self._config, self._logger, self._fastest = config, logger, fastest
        self._selector = getattr(config, "algorithm_selector", None)
        cached = config._cache and not config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE)
        self._entries = config._cache._entries if cached else {}
        self._picked = []

    def pick(self, name, layers, precision):
        """For the engine's layer `name`, into which these layers of the network were fused."""
        head = layers[0]
        timed = head.type.name in ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")
        context = IAlgorithmContext(name, head.num_inputs, layers[-1].num_outputs)
        tensors = [*head._inputs, *layers[-1]._outputs]
        offered = list(filter(self._is_allowed, TACTICS if timed else TACTICS[:1]))
        algorithms = {t: IAlgorithm(t, self._time(t), tensors) for t in offered}
        if self._selector is not None:
            kept = self._selector.select_algorithms(context, list(algorithms.values()))
            if not kept and "REJECT_EMPTY_ALGORITHMS" in self._config._flags:
                raise Refusal(f"The algorithm selector left no tactic for {name}.")
            offered = [offered[index] for index in kept] or offered
        tactic = offered[0]
        if len(offered) > 1:
            tactic = self._recall_or_time(name, self._key(name, layers, precision), offered)
        self._picked.append((context, algorithms[tactic]))
        return tactic

    def report(self):
        if self._selector is not None and self._picked:
            self._selector.report_algorithms(*map(list, zip(*self._picked, strict=True)))

    def _time(self, tactic):
        return 0.01 if tactic.name == self._fastest else 0.02 + TACTICS.index(tactic) / 100

    def _is_allowed(self, tactic):
        sources = self._config.get_tactic_sources()
        on = ["", *(source.name for source in TacticSource if sources >> int(source) & 1)]
        room = self._config.get_memory_pool_limit(MemoryPoolType.WORKSPACE)
        return tactic.source in on and tactic.workspace <= room

    def _key(self, name, layers, precision):
        """Like layers share an entry, unless the cache is editable."""
        own = name if "EDITABLE_TIMING_CACHE" in self._config._flags else ""
        work = [(layer._node.op_type, [t.shape for t in layer._inputs]) for layer in layers]
        return "0x" + hashlib.sha256(repr((own, work, precision)).encode()).hexdigest()[:32]

    def _recall_or_time(self, name, key, offered):
        editable = "EDITABLE_TIMING_CACHE" in self._config._flags
        if key in self._entries:
            if hit := [tactic for tactic in offered if tactic.hash == self._entries[key][0]]:
                return hit[0]
            if editable:
                raise Refusal(f"The timing cache names a tactic that {name} cannot use.")
        if "ERROR_ON_TIMING_CACHE_MISS" in self._config._flags:
            raise Refusal(f"The timing cache has no entry for {name}.")
        best, *_ = ranked = sorted(offered, key=self._time)
        self._entries[key] = (best.hash, self._time(best))
        if editable:  # The log is the only place that ties keys to layers, and lists the tactics.
            rows = [
                f"{TACTICS.index(t):4}, {self._time(t):.7f}, "
                f"{self._time(t) / self._time(best):.5f}, 0.50000, {t.name}, {t.hash:#x}, "
                for t in ranked
            ]
            table = [
                f"Autotuning op {name}(key: {key}):",
                "Sorted table of all evaluated tactics:",
                "tactic_id, cost(in ms), cost/fastest_cost, prediction_correlation, kernel_name, "
                "tactic_hash, tunable_parameter",
                *rows,
                "The selected tactic is (tactic hash, cost(in ms)):"
                f"{best.hash:#x},  {self._time(best)}",
            ]
            self._logger.log(ILogger.VERBOSE, "\n".join(table))
        return best
