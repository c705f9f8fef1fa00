from tests.fix.properties import MICROSOFT, Node, Weight, assert_holds, floats, maybe, pick


def draw(rng):
    op_type = pick(rng, "FusedConv", "FusedGemm", "FusedMatMul")
    if op_type == "FusedMatMul":
        inputs = [floats(rng, 3, 3, 3, 3), floats(rng, 3, 3, 3, 3)]
        attributes = {f"trans{name}": pick(rng, 0, 1) for name in ("A", "B", "BatchA", "BatchB")}
        return Node(op_type, inputs, {**attributes, "alpha": 0.5}, **MICROSOFT)
    activation, values = pick(rng, ("Relu", []), ("LeakyRelu", [0.1]), ("HardSigmoid", [0.3, 0.4]))
    if op_type == "FusedGemm":
        inputs = [floats(rng, 2, 4), Weight(floats(rng, 3, 4)), Weight(floats(rng, 3))]
        attributes = dict(
            zip(("activation_alpha", "activation_beta"), values, strict=False), transB=1
        )
    else:
        activation, values = pick(rng, (activation, values), ("Clip", [0.0, 1.5]))
        inputs = [floats(rng, 2, 2, 5, 5), Weight(floats(rng, 3, 2, 3, 3)), Weight(floats(rng, 3))]
        inputs.append(maybe(rng, floats(rng, 2, 3, 5, 5)))
        attributes = {"pads": [1] * 4, **({"activation_params": values} if values else {})}
    attributes["activation"] = activation
    return Node(op_type, inputs, attributes, fixed_axes={(0, 1), (3, 1)}, **MICROSOFT)


def test_each_fusion_is_undone():
    assert_holds("fused_product", draw, 16)
