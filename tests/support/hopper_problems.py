"""Small problems that together reach every path of the Mosaic GPU kernels, on a GPU with two SMs."""

from mp_kernels.core.arrays import BF16, F16, F32
from tests.support import kernel_cases as cases

GELU = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
SILU = {"bias_dtype": BF16, "activation": "silu", "with_slope": True}
RESIDUAL_BACKWARD = {"scale_dtype": F32, "scale_offset": 1.0, "dsum_dtype": F32, "dx_dtypes": (BF16, F32)}
# These leaves combine full chunks, a shorter chunk, chunks of 16 and single elements in different ways.
LEAVES = [(3, 4096 + 128 + 1), (7, 27), (128,), (), (2, 4096)]
MIXED = (F16, BF16, F32)

PROBLEMS = {
    # Three tiles of three steps each, on four stages, so the ring of stages wraps in the middle of a tile.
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
    "norm with overlapping columns": cases.norm(4, 4096 + 64),
    "norm with overlapping rows and columns": cases.norm(21, 202, F16, residual_dtype=F32, groups=2),
    "norm of a few short rows": cases.norm(3, 7),
    "norm of one column": cases.norm(130, 1, F32),
    "norm of scalars": cases.norm(3, 1),
    "norm 50257": cases.norm(2, 50257),
    # Each program has more blocks than stages, and some have one more than others.
    "backward": cases.norm_backward(8 * 13, 384),
    "backward 576": cases.norm_backward(28, 576, F16, groups=2),
    "backward of one row": cases.norm_backward(1, 128, F32, scale_dtype=None, with_dscale=False),
    "backward of x alone": cases.norm_backward(7, 1024, with_dscale=False),
    "add backward": cases.norm_backward(7, 2 * 4096 + 1024 + 128, **RESIDUAL_BACKWARD),
    "backward read twice": cases.norm_backward(3, 65536, dsum_dtype=BF16),
    "backward with overlapping rows and columns": cases.norm_backward(16 * 5 + 3, 200, groups=2),
    # Unaligned rows are neither prefetched nor accumulated in shared memory.
    "backward of unaligned rows": cases.norm_backward(16 * 3 + 5, 202, **RESIDUAL_BACKWARD),
    "backward of a few short rows": cases.norm_backward(3, 7),
    "backward of a few aligned rows": cases.norm_backward(3, 100, F32),
    "backward of one column": cases.norm_backward(130, 1),
    "backward of scalars": cases.norm_backward(3, 1, F16),
    "backward 4095": cases.norm_backward(5, 4095),
    "backward 50257": cases.norm_backward(3, 50257),
    "layer norm with overlapping rows and columns": cases.layer_norm(21, 202, F16, groups=2),
    "layer norm read again": cases.layer_norm(2, 16384 + 130, scale_dtype=None),
    "layer norm backward": cases.layer_norm_backward(8 * 13, 384),
    "layer norm backward with overlapping rows and columns": cases.layer_norm_backward(16 * 3 + 5, 202),
    "layer norm backward of the bias alone": cases.layer_norm_backward(3, 7, with_dscale=False),
    "unscale": cases.unscale(LEAVES, MIXED, (F32, F16, BF16)),
    "unscale in place": cases.unscale(LEAVES, (F32, BF16), (F32,), in_place=(True, False)),
    "unscale mapped": cases.unscale(LEAVES[:4], groups=2),
    "stats": cases.stats(LEAVES, MIXED),
    "stats mapped": cases.stats(LEAVES[:4], groups=2),
}
# Before Hopper there is no TMA, so the backward pass runs different code.
BACKWARD_PROBLEMS = {name: problem for name, problem in PROBLEMS.items() if "backward" in name}
# For each variant of the persistent matmul: a problem, and the fields of the candidate that runs it. Every
# program takes several tiles, and the ring wraps in the middle of one.
SCHEDULES = {
    "ping pong": (cases.matmul(5 * 128 - 56, 128, 4 * 64, **GELU), {"schedule": "ping_pong"}),
    "ping pong, transposed": (
        cases.matmul(192, 64, 72, batch=2, transpose_a=True, out_dtype=F32),
        {"schedule": "ping_pong"},
    ),
    "deep blocks": (cases.matmul(136, 256, 384, transpose_b=True), {"block_k": 128, "block_n": 256}),
    "split k": (cases.matmul(60, 100, 1024, transpose_a=True, **SILU), {"splits": 2}),
    "cluster along m": (cases.matmul(512, 256, 192), {"cluster": "m", "block_n": 256}),
    "cluster along n": (cases.matmul(256, 512, 256, bias_dtype=F32), {"cluster": "n", "block_k": 128}),
    "ping pong in a cluster": (cases.matmul(256, 384, 192), {"schedule": "ping_pong", "cluster": "m"}),
    "tcgen05": (cases.matmul(7 * 128 - 8, 192, 136, **GELU), {"schedule": "tcgen05", "block_n": 256}),
    "tcgen05, transposed": (
        cases.matmul(192, 128, 192, batch=2, dtype=F16, transpose_a=True, transpose_b=True),
        {"schedule": "tcgen05", "block_n": 128},
    ),
}
