"""The engines that can be the candidate. Code asks a row what it can do, never for its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineKind:
    """What is known of an engine before it starts. The defaults are those of a user's own."""

    title: str = ""
    adapter: str = ""  # Its module in `worker/`.
    module: str = ""  # What an interpreter that has it can import, if it is found by itself.
    trtexec: str = ""  # The command that builds it from trtexec's flags.
    polygraphy: str = "polygraphy"
    tunable: tuple[str, ...] = ()  # The settings that `fix` may try.
    is_provider: bool = False  # It takes provider options, and one profile.
    builds_side_by_side: bool = False  # On the CPU alone, with kernels that no timing picks.
    has_optimizers: bool = False  # Passes that `disabled_optimizers` can switch off.
    run_for_real: bool = True  # In our own tests, and not only through a stand-in.
    if_gpu_refused: str = "Install a version that supports it."


ENGINES = {
    "tensorrt": EngineKind(
        *("TensorRT", "tensorrt_adapter", "tensorrt", "trtexec"),
        tunable=("level", "tf32"),
        run_for_real=False,
    ),
    "tensorrt-rtx": EngineKind(
        *("TensorRT-RTX", "tensorrt_adapter", "tensorrt_rtx", "tensorrt_rtx"),
        polygraphy="POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy",
        tunable=("level",),
        builds_side_by_side=True,
        if_gpu_refused="Install an earlier one: pip install 'tensorrt-rtx<1.7'.",
    ),
    "onnxruntime": EngineKind("ONNX Runtime", "onnxruntime_adapter", has_optimizers=True),
    "onnxruntime-tensorrt": EngineKind(
        *("ONNX Runtime", "onnxruntime_adapter", "", "trtexec"),
        tunable=("level",),
        is_provider=True,
    ),
}
