"""Files that release 0.1.0 wrote still open, and mean what they meant. `write_files.py` made them."""

import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
import mp_core.optax as mpo
from bench.train import cli
from tests.release import models
from tests.release.models import FILES, WEIGHTS, X
from tests.support.accuracy import BOUNDS, assert_accurate, f64
from tests.support.backends import needs_nnx, requirements
from tests.support.programs import product_dtypes


def load(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def test_policies():
    parsed, constructed = load("policies")
    assert {parsed, constructed} == {mp.get_policy("p=f32,c=bf16,o=f16"), mp.get_policy("c=f16,o=f32")}
    assert parsed.with_output_dtype(jnp.float32) == mp.get_policy("c=bf16,o=f32")
    assert mp.matmul(X, WEIGHTS[0], policy=parsed).dtype == jnp.float16


def test_loss_scales():
    none, static, dynamic = load("loss_scales")
    assert [scale.scale(jnp.float32(1)) for scale in (none, static, dynamic)] == [1, 256, 1024]
    assert dynamic.adjust(True).loss_scale == 4096  # The stored counter completes the period of 2.
    assert dynamic.adjust(False).loss_scale == 512  # the stored minimum


def test_loss_scaled_state_in_the_middle_of_an_accumulation():
    state = load("loss_scaled")
    stats = mpo.stats(state)
    assert (stats.scale, stats.skipped, stats.nonfinite_paths) == (512, 1, ("w",))
    updates, _ = jax.jit(models.optimizer().update)({"w": np.full(2, 2048, np.float32)}, state)
    np.testing.assert_array_equal(updates["w"], [3, 3])  # the mean of 1024 and 2048, unscaled


LINEN_VARIABLES = {"params": {"first": {"kernel": WEIGHTS[0]}, "second": {"kernel": WEIGHTS[1]}}}
FORWARD = {
    "linen": lambda model, x: model.apply(LINEN_VARIABLES, x),
    "nnx": lambda model, x: model(x),
    "equinox": lambda model, x: jax.vmap(model)(x),
    "haiku": lambda params, x: models.haiku_model().apply(params, x),
}


@pytest.mark.parametrize("framework", ["linen", pytest.param("nnx", marks=needs_nnx), "equinox", "haiku"])
def test_a_model_keeps_its_weights_policy_and_rules(framework):
    stored = load(framework)

    def forward(x):
        return FORWARD[framework](stored, x)

    assert product_dtypes(forward, X) == ["float16", "float32"]
    assert_accurate(jax.jit(forward)(X), f64(X) @ WEIGHTS[0] @ WEIGHTS[1], bound=3 * BOUNDS["float16"])


@pytest.mark.slow
def test_a_training_checkpoint_resumes_as_it_did_in_the_release(tmp_path, capsys):
    shutil.copy(FILES / "checkpoint.npz", tmp_path)
    assert cli.main([*models.TRAIN_OPTIONS, f"--checkpoint={tmp_path}", "--steps=6"]) == 0
    assert "after step 3" in capsys.readouterr().out
    with np.load(tmp_path / "checkpoint.npz") as saved:
        history = json.loads(saved["run"].tobytes())["history"]
    expected = json.loads((FILES / "history.json").read_text())
    assert (history["scales"], history["skips"]) == (expected["scales"], expected["skips"])
    np.testing.assert_array_equal(history["losses"][:3], expected["losses"][:3])
    np.testing.assert_allclose(history["losses"][3:], expected["losses"][3:], rtol=1e-3)


@pytest.mark.parametrize(
    ("target", "backend"),
    [pytest.param(*pair, marks=requirements(pair[1])) for pair in models.WINNERS.items()],
)
def test_auto_follows_every_entry_of_a_tuning_cache(target, backend, tmp_path, monkeypatch):
    def rows():
        return mp.explain(models.every_op, *models.EVERY_OP_ARGUMENTS, target=target).rows

    assert not any(row.reason.startswith("tuned") for row in rows())
    # An entry counts only on the JAX version that it was timed on.
    cache = tmp_path / "tuning.json"
    cache.write_text((FILES / "tuning.json").read_text().replace("jax 0.12.1", f"jax {jax.__version__}"))
    monkeypatch.setenv("MP_TUNING_CACHE", str(cache))
    tuned = rows()
    assert [(row.backend, row.reason.startswith("tuned")) for row in tuned] == [(backend, True)] * 13
    # The Mosaic GPU kernels have other tiles today, so their entries decide only the backend.
    if backend in ("triton", "mosaic_tpu"):
        assert [row.tiles for row in tuned] == json.loads((FILES / "tuned_tiles.json").read_text())[target]
