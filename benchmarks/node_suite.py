"""Runs ONNX's own node tests through the product, with ONNX Runtime as the candidate.

    python -m benchmarks.node_suite [PATTERN]

A finding counts as confirmed only if plain ONNX Runtime, with no bisect-trt involved, refuses the
same model or misses the suite's expected outputs.
"""

import collections
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from bisect_trt.core.options import Request
from bisect_trt.errors import BisectError
from tests.warm import warm_workers


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def plain_verdict(case):
    """What the verdict should be, by ONNX Runtime and the suite alone."""
    inputs, expected = ([_array(value) for value in values] for values in case.data_sets[0])
    model = case.model
    try:
        session = ort.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        feeds = {v.name: np.asarray(x) for v, x in zip(model.graph.input, inputs, strict=False)}
        for got, wanted in zip(session.run(None, feeds), expected, strict=True):
            if np.asarray(wanted).dtype.kind in "OU":
                np.testing.assert_array_equal(got, wanted)
            else:
                got = got.view(wanted.dtype) if got.itemsize == wanted.itemsize == 1 else got
                np.testing.assert_allclose(
                    got.astype(float), wanted.astype(float), case.rtol, case.atol
                )
    except AssertionError:
        return "diverge"
    except Exception:
        return "fails"
    return "agree"


def grade(case, run, folder):
    onnx.save(case.model, folder / "model.onnx")
    pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    inputs = []
    for position, (value, data) in enumerate(pairs):
        if value.type.HasField("tensor_type"):
            path = folder / f"{position}.pb"
            onnx.save_tensor(numpy_helper.from_array(np.asarray(_array(data))), path)
            inputs.append(f"{value.name}={path}")
    try:
        findings = run(Request(folder / "model.onnx", inputs))
    except BisectError as error:
        return "refused with a message", str(error)
    except Exception:
        return "TRACEBACK", traceback.format_exc()[-500:]
    if not findings.findings:
        return findings.verdict, findings.summary
    if plain_verdict(case) != findings.verdict:
        return "FALSE FINDING", f"{findings.summary} {findings.findings[0].message}"
    return f"{findings.verdict}, confirmed", f"{findings.summary} {findings.findings[0].message}"


def main():
    ort.set_default_logger_severity(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [c for c in collect_testcases(None) if re.search("".join(sys.argv[1:]), c.name)]
    counts = collections.Counter()
    with warm_workers("onnxruntime") as run, tempfile.TemporaryDirectory() as folder:
        for case in cases:
            result, detail = grade(case, run, Path(folder))
            counts[result] += 1
            if result != "agree":
                print(f"{result}: {case.name}: {detail}", flush=True)
    print(
        f"onnx {onnx.__version__}, onnxruntime {ort.__version__}, "
        f"{len(cases)} tests: {dict(counts)}"
    )


if __name__ == "__main__":
    main()
