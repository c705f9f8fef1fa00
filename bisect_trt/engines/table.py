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
    has_own_release: bool = False  # Its version is that of its trtexec,
    like_release: tuple[int, ...] = ()  # or else it reads flags as this one does.
    takes_settings: bool = False  # Those of `worker/builder_settings.py`, and dynamic plugins.
    tunable: tuple[str, ...] = ()  # The settings that `fix` may try.
    is_provider: bool = False  # It takes provider options, and one profile.
    builds_side_by_side: bool = False  # On the CPU alone, with kernels that no timing picks.
    prefers_whole_activations: bool = False  # Measured to be faster in FP32 than in mixed types.
    has_optimizers: bool = False  # Passes that `disabled_optimizers` can switch off.
    takes_plugins: bool = True  # Its parser looks for a plugin where it lacks an operator.
    run_for_real: bool = True  # In our own tests, and not only through a stand-in.
    if_gpu_refused: str = "Install a version that supports it."


ENGINES = {
    "tensorrt": EngineKind(
        *("TensorRT", "tensorrt_adapter", "tensorrt", "trtexec"),
        has_own_release=True,
        takes_settings=True,
        tunable=("level", "tf32"),
        run_for_real=False,
    ),
    "tensorrt-rtx": EngineKind(
        *("TensorRT-RTX", "tensorrt_adapter", "tensorrt_rtx", "tensorrt_rtx"),
        polygraphy="POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy",
        like_release=(11, 0),
        takes_settings=True,
        tunable=("level",),
        builds_side_by_side=True,
        prefers_whole_activations=True,
        takes_plugins=False,
        if_gpu_refused="Install an earlier one: pip install 'tensorrt-rtx<1.7'.",
    ),
    "onnxruntime": EngineKind("ONNX Runtime", "onnxruntime_adapter", has_optimizers=True),
    "onnxruntime-tensorrt": EngineKind(
        *("ONNX Runtime", "onnxruntime_adapter", "", "trtexec"),
        like_release=(10, 16),
        tunable=("level",),
        is_provider=True,
    ),
}
