"""How the GPU kernels divide the leaves of a large pytree among launches."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from mp_kernels.core.arrays import BF16, F32
from mp_kernels.ops.unscale.launches import leaves_by_launch
from tests.support import kernel_cases as cases


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=60), st.integers(1, 16))
def test_every_leaf_is_in_one_launch_and_no_launch_is_too_large(sizes, most):
    launches = leaves_by_launch(cases.unscale([(size,) for size in sizes], (BF16, F32)), most)
    assert sorted(leaf for launch in launches for leaf in launch) == list(range(len(sizes)))
    assert all(1 <= len(launch) <= most for launch in launches)


def test_a_tree_of_repeated_layers_needs_few_distinct_kernels():
    layer = [(768,), (768, 768), (768, 3072), (3072,), (3072, 768), (16, 768), (768,)]
    shapes = [(50257, 768), (1024, 768), *layer * 143]
    launches = leaves_by_launch(cases.stats(shapes), 128)
    kernels = {tuple(math.prod(shapes[leaf]) for leaf in launch) for launch in launches}
    assert sum(map(len, kernels)) <= 150 and len(launches) < 2 * math.ceil(len(shapes) / 128)
