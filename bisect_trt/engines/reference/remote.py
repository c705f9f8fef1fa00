"""The reference in a worker process, so that a crash in one of its kernels is survived."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import onnx

from bisect_trt.core.experiment import Experiment
from bisect_trt.core.tasks import Work
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.process import Reply, Worker, read_tensors
from bisect_trt.engines.reference.operators import learn_types
from bisect_trt.engines.worker import wire
from bisect_trt.errors import InconclusiveError, InstallError, first_line
from bisect_trt.graph.index import Graph
from bisect_trt.graph.precision import formats_to_assume
from bisect_trt.numerics.contenders import Contenders
from bisect_trt.numerics.envelope import Envelope
from bisect_trt.numerics.evaluation import Evaluation, Fact, Gap, Question, Reference, Run, Tensors
from bisect_trt.numerics.ranking import Ranking
from bisect_trt.numerics.suppression import Suppression

# Of an envelope.
_PARTS: dict[str, Any] = {"ranking": Ranking, "contenders": Contenders, "suppression": Suppression}


class RemoteReference:
    def __init__(self, device: str, scratch: Path, log: Path, budget: Budget) -> None:
        self._budget = budget
        adapter = "bisect_trt.engines.reference.adapter"
        self._worker = Worker(sys.executable, adapter, scratch, log, device=device)
        self._worker.send("describe")  # Starts up while the model loads.
        self._description: dict[str, Any] = {}
        self._turn = threading.Lock()  # Work that is done ahead of need asks from other threads.

    def describe(self) -> dict[str, Any]:
        if not self._description:
            with self._turn:
                self._await_description()
        return self._description

    def _await_description(self) -> None:
        if not self._description:
            reply = self._worker.wait(self._budget.deadline)
            if reply.result is None:
                cause = _cause(reply).removeprefix("UnfitError: ")
                hint = "Run `bisect-trt doctor`."
                raise InstallError(f"The reference does not start: {cause}.", hint)
            self._description = reply.result

    def bind(self, graph: Graph, float32_bits: int) -> Reference:
        """Also puts right the types that the graph had to guess."""
        learn_types(graph, self._result_types)
        model = self._worker.new_file()
        Path(model).write_bytes(graph.model.SerializeToString())

        def evaluate(experiment: Experiment, question: Question) -> Evaluation:
            precision, widened = formats_to_assume(graph, experiment, narrow=question.narrow)
            reply = self._evaluate(
                _work_of(question),
                model=model,
                weights_folder=str(graph.weights_folder),
                float32_bits=float32_bits,
                nodes=sorted(experiment.nodes),
                outputs=experiment.outputs,
                given=wire.write(
                    self._worker.new_file(), {**experiment.feeds, **experiment.constants}
                ),
                precision=precision,
                widened=widened,
                question=dataclasses.asdict(question),
                held=self._budget.memory.held,
                remembered=self._budget.memory.remembered,
                idle=self._budget.memory.idle,
                out=self._worker.new_file(),
            )
            if reply.result is None:
                self._budget.check_time()
                raise InconclusiveError(f"The reference gave no answer: {_cause(reply)}.")
            return _decode(reply.result)

        return evaluate

    def whole(self, model: onnx.ModelProto, weights_folder: Path) -> Run:
        path = Path(self._worker.new_file())
        path.write_bytes(model.SerializeToString())

        def run(feeds: Tensors) -> Tensors:
            self._budget.check_time()
            reply = self._call(
                "run_whole",
                model=str(path),
                weights_folder=str(weights_folder),
                given=wire.write(self._worker.new_file(), feeds),
                out=self._worker.new_file(),
            )
            if reply.result is None:
                self._budget.check_time()
                raise InconclusiveError(f"The reference gave no answer: {_cause(reply)}.")
            if "problem" in reply.result:
                raise InconclusiveError(reply.result["problem"])
            return read_tensors(reply.result["tensors"])

        weakref.finalize(run, path.unlink, missing_ok=True)
        return run

    def close(self) -> None:
        self._worker.close()

    def _result_types(self, model: bytes) -> list[int]:
        reply = self._call("result_types", model=model.hex())
        return reply.result["types"] if reply.result else []

    def _evaluate(self, work: Work, **arguments: Any) -> Reply:
        self.describe()
        with self._turn, self._budget.busy(work, len(arguments["nodes"])) as task:
            self._worker.on_progress = functools.partial(setattr, task, "done")
            return self._worker.call("evaluate", self._budget.deadline, **arguments)

    def _call(self, call: str, **arguments: Any) -> Reply:
        self.describe()
        with self._turn:
            return self._worker.call(call, self._budget.deadline, **arguments)


def _work_of(question: Question) -> Work:
    if question.rounded_runs:
        return "envelope"
    return "narrow" if question.narrow else "values"


def _decode(result: dict[str, Any]) -> Evaluation:
    arrays = read_tensors(result["arrays"])

    def restored(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _PARTS[name](**restored(value))
            if isinstance(value, dict)
            else arrays.get(value, value)
            for name, value in fields.items()
        }

    return Evaluation(
        tensors=read_tensors(result["tensors"]),
        envelopes={name: Envelope(**restored(each)) for name, each in result["envelopes"].items()},
        facts={
            name: Fact(tuple(shape), dtype, None if values is None else tuple(values), *rest)
            for name, (shape, dtype, values, *rest) in result["facts"].items()
        },
        gaps={name: Gap(*fields) for name, fields in result["gaps"].items()},
        substituted=tuple(result["substituted"]),
        runs=[read_tensors(run) for run in result["runs"]],
    )


def _cause(reply: Reply) -> str:
    if reply.timed_out:
        return "it ran past its deadline"
    if reply.killed:
        return "it was killed, most likely for want of memory"
    return f"it crashed ({reply.died})" if reply.died else first_line(reply.error)
