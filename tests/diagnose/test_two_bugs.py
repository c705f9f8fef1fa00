"""A bug that recurs in like blocks, beside another bug."""

from tests.diagnose.scripted import Scripted, diagnosed, model_of, normal

BLOCKS = 4


def named(engine):
    blocks = (
        f"m{n} = MatMul(r{n}, w{n})  t{n} = Tanh(m{n})  e{n} = Erf(t{n})  "
        f"p{n} = MatMul(e{n}, w{n})  r{n + 1} = Sin(p{n})"
        for n in range(BLOCKS)
    )
    model = model_of(
        f"g (float[8, 16] r0) => (r{BLOCKS}) {{ {'  '.join(blocks)} }}",
        **{f"w{n}": (16, 16) for n in range(BLOCKS)},
    )
    found = diagnosed(model, {"r0": normal(8, 16)}, engine)
    return sorted([node.name for node in each.nodes] for each in found.findings)


def in_blocks(letter, numbers, factor):
    return {f"{letter}{n}": lambda value: factor * value for n in numbers}


def test_a_second_bug_between_the_places_of_the_first_is_found():
    engine = Scripted(fused={**in_blocks("t", range(BLOCKS), 0.5), **in_blocks("r", [2], 1.3)})
    places = [name for n in range(BLOCKS) for name in (f"m{n}", f"t{n}")]
    assert named(engine) == [places, ["p1", "r2"]]


def test_a_like_place_that_is_wrong_for_another_reason_does_not_join():
    engine = Scripted(spoil=in_blocks("t", [2, 3], 0.9), fused=in_blocks("t", [0, 1], 0.5))
    assert named(engine) == [["m0", "t0", "m1", "t1"], ["t2"], ["t3"]]


def test_the_places_above_another_bug_are_found_too():
    engine = Scripted(spoil=in_blocks("t", [2], 0.9), fused=in_blocks("t", [0, 1, 3], 0.5))
    assert ["m0", "t0", "m1", "t1", "m3", "t3"] in named(engine)
