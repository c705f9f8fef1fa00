from tests.fix.properties import Node, Weight, assert_holds, floats, maybe, pick, sizes


def draw(rng, may_be_free=False):
    """TensorRT takes no free number of channels, so only the reference gets free sizes."""
    rank, stride, kernel = pick(rng, 1, 2), pick(rng, 1, 2, 3), pick(rng, 3, 4)
    x = floats(rng, 2, 2, *sizes(rng, rank))
    whole = [(size - 1) * stride + kernel for size in x.shape[2:]]
    attributes = {
        "strides": [stride] * rank,
        "output_shape": [size + int(rng.integers(-2, stride)) for size in whole],
        "auto_pad": pick(rng, "NOTSET", "SAME_UPPER", "SAME_LOWER"),
    }
    weight, bias = Weight(floats(rng, 2, 3, *[kernel] * rank)), maybe(rng, Weight(floats(rng, 3)))
    return Node(
        "ConvTranspose",
        [x, weight, bias] if bias else [x, weight],
        attributes,
        may_be_free=may_be_free,
    )


def test_the_same_part_of_the_whole_result_is_kept():
    assert_holds("deconv_output_shape", lambda rng: draw(rng, may_be_free=True), 10)
