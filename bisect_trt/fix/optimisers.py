"""Finds the passes of ONNX Runtime's optimiser that a fault needs, by switching them off."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.experiment import Status
from bisect_trt.trial.trial import Scene, Sighting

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


def guilty_optimisers(case: Case, book: Casebook) -> list[str]:
    """Found on the cut, and checked on the model. Nothing if they do not cure both."""
    cut, failed = case.cut, case.finding.kind == "unsupported"
    if cut is None or case.finding.rate:
        return []
    book.step("find the optimiser pass")

    def cures_cut(names: Sequence[str]) -> bool:
        seen = _without(cut, names)
        return not seen.outcome.failed and not seen.symptom

    if not cures_cut(_PASSES):
        return []
    names = minimal_subset(_PASSES, cures_cut)
    whole = _without(case.scene, names)
    affected = case.finding.affected_outputs or case.scene.outputs
    ran = whole.outcome.status in (Status.RAN, Status.BUILT)
    return names if ran and (failed or whole.symptom.wrong.keys().isdisjoint(affected)) else []


def _without(scene: Scene, names: Sequence[str]) -> Sighting:
    config = dataclasses.replace(scene.experiment.config, disabled_optimizers=tuple(names))
    return scene.observe(config=config)
