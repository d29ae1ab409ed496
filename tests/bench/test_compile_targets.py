"""Limits on the bytes, launches and memory of whole programs, compiled for each chip."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from bench import model
from bench.compile.programs import BASELINE, build
from bench.compile.targets import target_mesh
from bench.families.transformer import POLICY
from bench.train import job, options
from bench.workload import size_in_bytes
from tests.support import gpu_checks
from tests.support.backends import GPU_BACKEND, kernels_in
from tests.support.toolchain import GPUS, TPUS, Case, compiled, on, shaped


def beside_its_baseline(target, program):
    reports = [compiled(target, build, program, variant) for variant in ("auto", BASELINE)]
    # An empty report would meet every limit. These programs read all their arguments.
    assert all(report.bytes_moved >= size_in_bytes(build(program, "auto").args) for report in reports)
    return reports


@pytest.mark.slow
@on(*GPUS, *TPUS)
def test_a_block_under_auto_moves_no_more_bytes_than_plain_jnp(target):
    ours, plain = beside_its_baseline(target, "block")
    assert ours.bytes_moved <= plain.bytes_moved


@pytest.mark.slow
@on("h100")
def test_a_block_under_auto_moves_fewer_bytes_on_an_h100(target):
    ours, plain = beside_its_baseline(target, "block")
    assert ours.pallas_launches and ours.bytes_moved < plain.bytes_moved


@on("h100")
def test_an_adamw_step_moves_no_more_bytes_than_jmp_in_fewer_launches(target):
    ours, jmp = beside_its_baseline(target, "adamw")
    assert ours.launches < jmp.launches
    assert ours.bytes_moved <= jmp.bytes_moved


@pytest.mark.slow
@on("h100")
def test_a_gradient_under_autocast_needs_at_most_seven_tenths_of_the_memory(target):
    ours, full = beside_its_baseline(target, "autocast")
    assert 0 < ours.temporary_bytes <= 0.7 * full.temporary_bytes


def main_jobs_step(target, *arguments):
    """The step that `python -m bench train` runs on the target."""
    with mock.patch.object(job, "choose_backend", functools.partial(job.choose_backend, target=target)):
        trainer, _ = job.build_trainer(args := options.parser().parse_args(arguments), None)
    inputs = trainer.inputs(np.zeros((args.batch, args.length + 1), np.int32))
    return Case(trainer.step, (jax.eval_shape(lambda: trainer.init(0)), *inputs), (0,), scope=trainer.active)


@on("h100")
@pytest.mark.parametrize("backend", [None, pytest.param("mosaic_gpu", marks=pytest.mark.slow)])
def test_the_main_jobs_step_compiles_with_every_kernel_and_no_spill(target, backend):
    report = compiled(target, main_jobs_step, target, *[f"--backend={backend}"] * bool(backend))
    launched = kernels_in(" ".join(step.source for step in report.steps if step.pallas))
    ops = ("matmul", "rms_norm", "rms_norm_bwd", "grad_stats")
    assert launched == {(op, backend or GPU_BACKEND) for op in ops} | {("cross_entropy", "mosaic_gpu")}
    gpu_checks.assert_no_spills(report)


def sharded_step(explicit):
    mesh = target_mesh("v5e", {model.DATA_AXIS: 2, model.MODEL_AXIS: 2}, explicit=explicit)
    config = model.Config(width=256, layers=1, heads=2, hidden=512)

    def step(params, tokens):
        with mp.use_backend("mosaic_tpu"):
            grads = jax.grad(lambda p: 8 * model.loss(model.fused_ops(POLICY), config, p, tokens))(params)
            return mp.unscale_and_check(grads, 8.0)

    def placed(array, spec):
        return shaped(array.shape, array.dtype).update(sharding=jax.NamedSharding(mesh, spec))

    params = jax.eval_shape(lambda: model.init_params(jax.random.key(0), config))
    args = (params, shaped((4, 129), jnp.int32))
    return Case(step, jax.tree.map(placed, args, (model.param_specs(config), model.TOKENS_SPEC)), mesh=mesh)


@on("v5e")
def test_a_step_over_explicit_axes_holds_every_kernel(target):
    report = compiled(target, sharded_step, True)
    launched = kernels_in(" ".join(step.source for step in report.steps if step.pallas))
    assert launched == {(op, "mosaic_tpu") for op in ("matmul", "rms_norm", "rms_norm_bwd", "unscale")}
    assert any(step.opcode.startswith("all-reduce") for step in report.steps)


@on("v5e")
def test_a_step_over_auto_axes_is_left_to_xla(target):
    report = compiled(target, sharded_step, False)
    assert report.launches and report.pallas_launches == 0
