"""Makes interpreters whose `tensorrt` is the stand-in in site/. CONTRIBUTING.md describes it."""

import dataclasses
import importlib
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
# Each release that the stand-in can be, with the CUDA that it is built for.
RELEASES = {"8.6.1": 11080, "10.3.0": 12060, "10.16.0": 12090, "11.1.0": 13000}


@dataclass(frozen=True)
class Fault:
    """Makes the results of some nodes wrong. Every condition that is given must hold."""

    node: str = ""  # An ONNX node's name.
    op: str = ""  # An operator, which a bundle's renaming leaves alone.
    tactic: str = ""  # A name in site/tensorrt/_tactics.py.
    precision: str = ""  # Of the layer: FLOAT, HALF or BF16.
    fused: bool = False  # Only where the node shares a layer with another.
    scale: float = 1.5
    refuses: str = ""  # The build fails with this message instead.
    warns: str = ""  # The builder logs this warning before it refuses.
    kills_cuda: str = ""  # A run fails with this, and so does all that its process does later.


class StandIn:
    """One installation in `folder`. `python` is its interpreter, for --python."""

    def __init__(self, folder, cuda, release, *, driver=13000, gpus=1, without=()):
        """`cuda` is from `compile_cuda`. `without` names modules that it cannot import."""
        self.folder, self.cuda = Path(folder), cuda / "libcuda.so.1"
        self.folder.mkdir()
        self._fixed = {
            "release": release,
            "cuda": str(self.cuda),
            "starts": gpus > 0 and driver // 1000 >= RELEASES[release] // 1000,
        }
        self.plant()
        name = f"tensorrt_cu{RELEASES[release] // 1000}_bindings"
        (metadata := self.folder / f"{name}-{release}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        variables = {
            "LD_LIBRARY_PATH": cuda,
            "STANDIN_FOLDER": self.folder,
            "STANDIN_WITHOUT": " ".join(("tensorrt_rtx", *without)),
            "STANDIN_CUDA": RELEASES[release],
            "STANDIN_DRIVER": driver,
            "STANDIN_GPUS": gpus,
            "PYTHONPATH": f"{HERE / 'site'}:{self.folder}:{os.environ.get('PYTHONPATH', HERE)}",
            "OPENBLAS_NUM_THREADS": 1,
        }
        line = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
        self.python = self.folder / "python"
        self.python.write_text(f'#!/bin/sh\nexec {shlex.join(line)} "$@"\n')
        self.python.chmod(0o755)

    def plant(self, *faults, fastest=("plain",), spares_reformats=False):
        """For the builds from now on. In its turn, each of `fastest` wins one build's timing.

        With `spares_reformats`, a layer between FP32 inputs and outputs of the network stays FP32.
        """
        planted = {"faults": list(map(dataclasses.asdict, faults)), "fastest": fastest}
        planted["spares_reformats"] = spares_reformats
        (self.folder / "settings.json").write_text(json.dumps(self._fixed | planted))
        (self.folder / "builds.jsonl").write_text("")
        return self

    @property
    def builds(self):
        """Since the last `plant`, from all processes: each build's settings and layers."""
        return list(map(json.loads, (self.folder / "builds.jsonl").read_text().splitlines()))

    def module(self, monkeypatch):
        """Its `tensorrt`, imported into this process and left out of `sys.modules`."""
        with monkeypatch.context() as patch:
            patch.setenv("STANDIN_FOLDER", str(self.folder))
            patch.syspath_prepend(HERE / "site")
            try:
                return importlib.import_module("tensorrt")
            finally:
                for name in [name for name in sys.modules if name.split(".")[0] == "tensorrt"]:
                    del sys.modules[name]


def build(trt, model, configure=lambda network, config: None, logger=None, flags=0):
    """As an application would. Gives the engine's bytes, or None."""
    logger = logger or trt.Logger()
    builder, creation = trt.Builder(logger), trt.NetworkDefinitionCreationFlag
    explicit = 1 << int(creation.EXPLICIT_BATCH) if hasattr(creation, "EXPLICIT_BATCH") else 0
    network, config = builder.create_network(explicit | flags), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse(model.SerializeToString())
    configure(network, config)
    return builder.build_serialized_network(network, config)


def compile_cuda(folder):
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "cuda.c"]
    subprocess.run(command, check=True)
    for name in ("libcudart.so", "libnvidia-ml.so.1"):  # One file, so one table of allocations.
        (folder / name).symlink_to("libcuda.so.1")
    return folder
