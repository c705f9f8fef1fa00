import pytest

from tests.fix.equivalence import assert_equivalent, op_types, rewritten


def model(attributes):
    return f"""g (float[n,3,5,7] x, float[n,6,4,2] grid) => (float[] y) {{
        y = GridSample<{attributes}>(x, grid) }}"""


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("corners", [0, 1])
def test_points_inside_and_outside_the_image_are_sampled_alike(padding, corners):
    text = model(f'padding_mode="{padding}", align_corners={corners}')
    assert "GridSample" not in op_types(assert_equivalent("grid_sample", text, 20))


def test_cubic_sampling_is_left_alone():
    assert rewritten("grid_sample", model('mode="cubic"'), 20) is None
