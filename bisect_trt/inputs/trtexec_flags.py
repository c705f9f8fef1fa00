"""The flags that trtexec has, going by its source in NVIDIA's release branches up to 11.1."""

from __future__ import annotations

import re
from typing import NamedTuple

from bisect_trt.core.options import FLAGS

# These change what trtexec prints, saves or times, or where it keeps things, and never the numbers.
HARMLESS = frozenset(
    """onnx saveEngine verbose v iterations warmUp duration sleepTime idleTime avgRuns percentile
    streams infStreams threads useSpinWait noSpinWait noDataTransfers includeDataTransfers
    useCudaGraph noCudaGraph useManagedMemory exposeDMA dumpOutput dumpProfile dumpLayerInfo
    dumpRefit exportTimes exportOutput exportProfile exportLayerInfo profilingVerbosity nvtxMode
    separateProfileRun skipInference buildOnly explicitBatch explicitPrecision monitorMemory tempdir
    tempfileControls dumpRawBindingsToFile runtimeCacheFile dumpOptimizationProfile timeDeserialize
    timeRefit useGpu avgTiming minTiming noCompilationCache errorOnTimingCacheMiss
    persistentCacheRatio allocationStrategy asyncFileReader getPlanVersionOnly allowGPUFallback
    excludeLeanRuntime setPluginsToSerialize saveDebugTensors saveAllDebugTensors""".split()
)
# Those that have no row among our own flags. Any program may have a --model, --output or --batch,
# so these count only as words of trtexec's own command.
_WITHOUT_A_ROW = frozenset(
    """accuracyAlgorithm accuracyThreshold adjustForDLA allowWeightStreaming best buildDLAStandalone
    calibProfile consistency cpuOnly decomposableAttentions directIO distributiveIndependence
    enablePluginOverride fp8 hardwareCompatibilityLevel heuristic ignoreParsedPluginLibs int4 int8
    l2LimitForTiling layerDeviceTypes leanDLLPath loadInputs loadRefOutputs markDebug
    markUnfusedTensorsAsDebugTensors maxBatch maxShapesCalib maxTactics minShapesCalib
    nativeInstanceNorm noBuilderCache optShapesCalib pluginInstanceNorm preview profile refit
    refitFromOnnx remoteAutoTuningConfig restricted runtimePlatform safe safetyPlugins setBuildRoute
    strictTypes stripAllWeights stripWeights tilingOptimizationLevel tuneBuildRouteFile
    tuneBuildRoutes uint8AsymmetricQuantizationDLA useDLACore useRuntime vc versionCompatible
    weightStreamingBudget weightless""".split()
)
_SPELLINGS = [spelling[2:] for flag in FLAGS.values() for spelling in flag.trtexec.split()]
CHANGE_RESULTS = _WITHOUT_A_ROW | {spelling.partition("=")[0] for spelling in _SPELLINGS}
KNOWN = HARMLESS | CHANGE_RESULTS
SWITCHES = {"int8", "fp8", "int4", "best", *(name for name in _SPELLINGS if "=" not in name)}
_HOLDS_A_LOGIN = "remoteAutoTuningConfig"
# Docker has a --device too, which takes a path.
_MENTION = re.compile(r"(?:--|(?<![\w-])-)(?!device[=\s]+[/a-z])(\w+)(?!\w|-\w|/|\.\w)", re.ASCII)


class TrtexecFlag(NamedTuple):
    """One flag of a command."""

    name: str
    value: str = ""

    def __str__(self) -> str:
        return f"--{self.name}={self.value}" if self.value else f"--{self.name}"

    def shown(self) -> str:
        """For reports, which are shared. The value of a flag that we do not know may be a key."""
        if self.name in KNOWN and self.name != _HOLDS_A_LOGIN:
            return str(self)
        return f"--{self.name}"


def mentioned_in(text: str) -> list[str]:
    """The name of each flag of trtexec's, wherever it stands and whatever surrounds it."""
    return [name for name in _MENTION.findall(text) if name in KNOWN and name != "v"]
