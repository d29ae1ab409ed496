"""Auto mesh axes with more devices than the suite has, and with a cache that two processes share."""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[3]


def in_a_subprocess(script, *args, **variables):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    environment = os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"} | variables
    done = subprocess.run(
        [sys.executable, "-c", script, *args], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


# XLA numbers the devices inside the `shard_map` in the order of the result's sharding.
ON_TWELVE_DEVICES = """
import itertools, jax, numpy as np
import mp_core as mp
from mp_kernels.runtime import lowering
lowering._PARTITIONED_PLATFORMS = ("cpu",)
a, b = (np.random.default_rng(i).integers(-2, 3, (2, 12, 12)).astype("float16") for i in range(2))
for names in itertools.permutations("mxy"):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), [{"m": 2, "x": 2, "y": 3}[n] for n in names]), names)
    for rows, inner in ("xy", "yx"):
        def product(a, b):
            a = jax.lax.with_sharding_constraint(a[0], jax.P(rows, inner))
            b = jax.lax.with_sharding_constraint(b[0], jax.P(inner))
            return jax.lax.with_sharding_constraint(mp.matmul(a, b), jax.P(rows))[None]
        with jax.set_mesh(mesh):
            fn = jax.jit(jax.shard_map(product, in_specs=jax.P("m"), out_specs=jax.P("m"), axis_names={"m"}))
            assert "mp_partitioned" in fn.lower(a, b).as_text()
            assert "all-gather" not in fn.lower(a, b).compile().as_text()
            np.testing.assert_array_equal(fn(a, b), a @ b)
"""


def test_sums_reach_the_right_devices_with_a_manual_axis_and_two_auto_axes():
    in_a_subprocess(ON_TWELVE_DEVICES, JAX_NUM_CPU_DEVICES="12")


COUNTS_CACHE_HITS = """
import sys, jax, numpy as np
import mp_core as mp
from mp_kernels.runtime import lowering
lowering._PARTITIONED_PLATFORMS = ("cpu",)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
mesh = jax.sharding.Mesh(jax.devices(), "a")
x = jax.device_put(np.ones((8, 8), "float16"), jax.NamedSharding(mesh, jax.P("a")))
for z_loss in map(float, sys.argv[1:]):
    lowered = jax.jit(lambda x: mp.linear_cross_entropy(x, x, np.arange(8), z_loss=z_loss)).lower(x)
    assert "mp_partitioned" in lowered.as_text()
    events.clear()
    print(round(float(lowered.compile()(x))), "/jax/compilation_cache/cache_hits" in events)
"""


def test_the_persistent_cache_hits_in_a_second_process_and_tells_ops_apart(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert in_a_subprocess(COUNTS_CACHE_HITS, "0", PYTHONHASHSEED="1", **cache) == "2 False\n"
    assert in_a_subprocess(COUNTS_CACHE_HITS, "1", "0", PYTHONHASHSEED="2", **cache) == "104 False\n2 True\n"
