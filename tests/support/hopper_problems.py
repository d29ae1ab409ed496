"""Small problems that between them reach every path of the Hopper kernels, on a chip of two cores."""

from mp_kernels.backend import BF16, F16, F32
from tests.support import kernel_cases as cases

GELU = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
SILU = {"bias_dtype": BF16, "activation": "silu", "with_slope": True}
RESIDUAL_BACKWARD = {"scale_dtype": F32, "scale_offset": 1.0, "dsum_dtype": F32, "dx_dtypes": (BF16, F32)}
# Whole pieces with a shorter one and single elements; only the last two kinds; each kind alone.
LEAVES = [(3, 4096 + 128 + 1), (5, 27), (128,), (), (2, 4096)]
MIXED = (F16, BF16, F32)

PROBLEMS = {
    # Two programs: three tiles of three steps on four stages, so the ring wraps in the middle of a tile.
    "matmul": cases.matmul(384, 256, 192),
    "matmul transposed": cases.matmul(
        192, 64, 72, batch=2, dtype=F16, out_dtype=F32, transpose_a=True, bias_dtype=F16, activation="relu"
    ),
    "linear over the edges": cases.matmul(136, 192, 64, transpose_b=True, **GELU),
    "matmul of one strip": cases.matmul(3, 64, 128, batch=3, transpose_b=True),
    "vector × matrix": cases.matmul(1, 128, 384, batch=2, **GELU),
    "vector × transposed": cases.matmul(1, 128, 384, transpose_b=True, **SILU),
    "matrix × vector": cases.matmul(128, 1, 640, batch=2, dtype=F16, **GELU),
    "transposed × vector": cases.matmul(128, 1, 256, transpose_a=True, out_dtype=F32, bias_dtype=F32),
    "dot": cases.matmul(1, 1, 384, batch=3, **SILU),
    "outer": cases.matmul(128, 256, 1, batch=2, transpose_a=True, transpose_b=True, **GELU),
    "scalar × vector": cases.matmul(1, 384, 1, bias_dtype=F32),
    "vector × scalar": cases.matmul(384, 1, 1, bias_dtype=F32),
    "scalars": cases.matmul(1, 1, 1, batch=3, out_dtype=F32, **GELU),
    "norm": cases.norm(16, 384, groups=2, scale_dtype=F32, scale_offset=1.0),
    "norm of one row": cases.norm(1, 640, F16, scale_dtype=None, eps=0.0),
    "norm 576": cases.norm(12, 576, F32, out_dtype=BF16),
    "add norm": cases.norm(3, 2 * 4096 + 1024 + 384, residual_dtype=F32),
    "add norm read twice": cases.norm(2, 65536 + 128, F16, residual_dtype=BF16),
    "norm read twice by warps": cases.norm(4, 4096 + 64),
    # Each program has more blocks than stages, and some have one more than others.
    "backward": cases.norm_backward(8 * 13, 384),
    "backward 576": cases.norm_backward(28, 576, F16, groups=2),
    "backward of one row": cases.norm_backward(1, 128, F32, scale_dtype=None, with_dscale=False),
    "backward of x alone": cases.norm_backward(7, 1024, with_dscale=False),
    "add backward": cases.norm_backward(7, 2 * 4096 + 1024 + 128, **RESIDUAL_BACKWARD),
    "backward read twice": cases.norm_backward(3, 65536, dsum_dtype=BF16),
    "unscale": cases.unscale(LEAVES, MIXED, (F32, F16, BF16)),
    "unscale in place": cases.unscale(LEAVES, (F32, BF16), (F32,), in_place=(True, False)),
    "unscale mapped": cases.unscale(LEAVES[:4], groups=2),
    "stats": cases.stats(LEAVES, MIXED),
    "stats mapped": cases.stats(LEAVES[:4], groups=2),
}
