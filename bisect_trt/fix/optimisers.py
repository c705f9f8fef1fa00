"""Finds the passes of ONNX Runtime's optimiser that a fault needs, by switching them off."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.trial import Observation, Trial

# As `disabled_optimizers` spells them in 1.32. ONNX Runtime has no call that lists them, and it
# ignores a name that it does not know. A rule is named, and not the pass that applies the rules.
_PASSES = """
AttentionFusion BiasDropoutFusion BiasGeluFusion BiasSkipLayerNormFusion BiasSoftmaxFusion
CastChainElimination CastElimination ClipQuantRewrite CommonSubexpressionElimination ConstantFolding
ConstantSharing ConvActivationFusion ConvAddActivationFusion ConvAddFusion ConvBNFusion
ConvMulFusion DivMulFusion DoubleQDQPairsRemover DynamicQuantizeMatMulFusion EliminateDropout
EliminateIdentity EliminateSlice EmbedLayerNormFusion ExpandElimination FastGeluFusion FuseReluClip
FuseFp16InitializerToFp32NodeTransformer GatherSliceToSplitFusion GatherToSliceFusion GeluFusion
GeluFusionL1 GeluFusionL2 GemmActivationFusion GemmSumFusion GemmTransposeFusion
GroupQueryAttentionFusion GroupQueryAttentionPreNormFusion LabelEncoderFusion LayerNormFusion
LayerNormFusionL1 LayerNormFusionL2 MatMulActivationFusion MatMulAddFusion
MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion MatMul_BatchNormalization_Fusion
MatmulTransposeFusion NchwcTransformer NhwcTransformer NoopElimination NotWhereFusion Pad_Fusion
PreShapeNodeElimination QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer
QDQSelectorActionTransformer QuickGeluFusion ReluQuantRewrite ReshapeFusion
SimplifiedLayerNormFusion SkipLayerNormFusion SliceConcatToSpaceToDepthFusion SwiGluFusion
TransposeOptimizer TransposeOptimizer_CPUExecutionProvider UnsqueezeElimination
WeightBiasQuantization WhereDummyDq
""".split()


def guilty_optimisers(fault: Fault, finding: Finding) -> list[str]:
    """Found on the cut, and checked on the model. Nothing if they do not cure both."""
    cut, failed = fault.cut, fault.kind == "unsupported"
    if cut is None or fault.rate:
        return []
    cut.listener.step("find the optimiser pass")

    def cures_cut(names: Sequence[str]) -> bool:
        observed = _without(cut, names)
        return not observed.outcome.failed and not observed.symptom

    if not cures_cut(_PASSES):
        return []
    names = minimal_subset(_PASSES, cures_cut)
    whole = _without(fault.trial, names)
    affected = finding.affected_outputs or fault.trial.outputs
    ran = whole.outcome.status in (Status.RAN, Status.BUILT)
    return names if ran and (failed or whole.symptom.wrong.keys().isdisjoint(affected)) else []


def _without(trial: Trial, names: Sequence[str]) -> Observation:
    config = dataclasses.replace(trial.experiment.config, disabled_optimizers=tuple(names))
    return trial.observe(config=config)
