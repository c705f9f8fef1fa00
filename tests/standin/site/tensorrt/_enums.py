"""The enums, with the members that each release has. Only data types keep NVIDIA's numbers."""

import enum

import ml_dtypes
import numpy as np

from ._release import EDITABLE_CACHE, SINCE_10, WEAK_TYPING

__all__ = ["nptype"]


class _Enum(enum.Enum):
    def __int__(self):
        return self.value


def _export(name, value):
    globals()[name] = value
    __all__.append(name)
    return value


def _enum(name, *groups):
    """Each group is some members, or False in a release that lacks them."""
    members = " ".join(filter(None, groups)).split()
    return _export(name, _Enum(name, members, start=0))


DataType = _enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8", SINCE_10 and "BF16 INT64 INT4")
BuilderFlag = _enum(
    "BuilderFlag",
    WEAK_TYPING and "FP16 INT8 FP8 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS",
    WEAK_TYPING and "REJECT_EMPTY_ALGORITHMS",
    WEAK_TYPING and SINCE_10 and "BF16 INT4",
    "DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS DIRECT_IO",
    SINCE_10 and "ERROR_ON_TIMING_CACHE_MISS DISABLE_COMPILATION_CACHE",
    EDITABLE_CACHE and "EDITABLE_TIMING_CACHE",
)
NetworkDefinitionCreationFlag = _enum(
    "NetworkDefinitionCreationFlag", WEAK_TYPING and "EXPLICIT_BATCH", SINCE_10 and "STRONGLY_TYPED"
)
TacticSource = _enum(
    "TacticSource",
    WEAK_TYPING and "CUBLAS CUBLAS_LT CUDNN",
    "EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS",
)
MemoryPoolType = _enum(
    "MemoryPoolType",
    "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM",
    SINCE_10 and "TACTIC_SHARED_MEMORY",
)
TensorFormat = _enum("TensorFormat", "LINEAR CHW2 HWC8 CHW4 CHW16 CHW32 DHWC8 CDHW32 HWC")
LayerType = _enum(
    "LayerType",
    "CONVOLUTION DECONVOLUTION MATRIX_MULTIPLY ACTIVATION ELEMENTWISE UNARY SOFTMAX SHUFFLE",
    "REDUCE CONSTANT SHAPE CAST IDENTITY QUANTIZE DEQUANTIZE PLUGIN_V2",
)
TensorIOMode = _enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _enum("TensorLocation", "DEVICE HOST")
DeviceType = _enum("DeviceType", "GPU DLA")
EngineCapability = _enum("EngineCapability", "STANDARD SAFETY DLA_STANDALONE")
ProfilingVerbosity = _enum("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
LayerInformationFormat = _enum("LayerInformationFormat", "ONELINE JSON")

# For each data type: the module's short name for it, and how its elements are held.
_TYPES = {
    "FLOAT": ("float32", np.float32),
    "HALF": ("float16", np.float16),
    "INT8": ("int8", np.int8),
    "INT32": ("int32", np.int32),
    "BOOL": ("bool", np.bool_),
    "UINT8": ("uint8", np.uint8),
    "FP8": ("fp8", ml_dtypes.float8_e4m3fn),
    "BF16": ("bfloat16", ml_dtypes.bfloat16),
    "INT64": ("int64", np.int64),
    "INT4": ("int4", ml_dtypes.int4),
}
HELD_AS = {member.name: np.dtype(_TYPES[member.name][1]) for member in DataType}
FLOATS = ("FLOAT", "HALF", "BF16")
DataType.itemsize = property(lambda self: HELD_AS[self.name].itemsize)
for _member in DataType:
    _export(_TYPES[_member.name][0], _member)


def nptype(trt_type):
    if HELD_AS[trt_type.name].isbuiltin != 1:
        raise TypeError(f"NumPy has no type for {trt_type}.")
    return HELD_AS[trt_type.name].type
