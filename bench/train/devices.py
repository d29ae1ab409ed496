"""Processes, the mesh, and moving arrays between the mesh and the host."""

import argparse
import contextlib
import functools
import hashlib
import math
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

from bench.train.options import MESH_AXES, UsageError

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")


def start(args: argparse.Namespace) -> jax.sharding.Mesh | None:
    """Joins the other processes, if any, and builds the mesh. Call it before anything touches a device."""
    named = [value is not None for value in (args.coordinator, args.processes, args.process_id)]
    if any(named) and (args.distributed or not all(named)):
        raise UsageError("give either --distributed, or all of --coordinator, --processes and --process-id.")
    if args.mesh and not args.distributed:
        _ask_for_cpu_devices(math.prod(args.mesh.values()) // (args.processes or 1))
    if args.coordinator:
        join(args.coordinator, args.processes, args.process_id)
    elif args.distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UsageError(f"--distributed found no cluster ({error}) Use --coordinator.") from error
    if args.mesh is None and jax.process_count() == 1:
        return None

    shape = tuple(args.mesh.values()) if args.mesh else (jax.device_count(), 1)
    needed, available = math.prod(shape), jax.device_count()
    # A process with no device in the mesh could not take part in a step.
    if needed > available or (needed < available and jax.process_count() > 1):
        raise UsageError(f"--mesh is for {needed} devices, but the job has {available}.")
    explicit = (jax.sharding.AxisType.Explicit,) * len(shape)
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        # In process order, which keeps the model axis within a host.
        return jax.sharding.Mesh(np.reshape(jax.devices(), shape), MESH_AXES, axis_types=explicit)
    return jax.make_mesh(shape, MESH_AXES, explicit, devices=jax.devices()[:needed])


def join(coordinator: str, processes: int, process_id: int) -> None:
    """`jax.distributed.initialize`. With a loopback coordinator, nothing listens on any other interface."""
    if process_id >= processes:
        raise UsageError(f"--process-id must be below --processes, got {process_id} and {processes}.")
    host = coordinator.rpartition(":")[0]
    loopback = host in _LOOPBACK_HOSTS
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if loopback else None,
    )
    with _cpu_collectives_on(host.strip("[]")) if loopback else contextlib.nullcontext():
        jax.devices()


def require_agreement(facts: Any) -> None:
    """Processes that went on with different settings would hang, or average unrelated models."""
    if jax.process_count() == 1:
        return
    digest = np.frombuffer(hashlib.sha256(repr(facts).encode()).digest(), np.uint8)
    if np.any(multihost_utils.process_allgather(digest) != digest):
        raise UsageError(
            "the processes disagree. All need the same options, the same text and the same --checkpoint "
            f"folder. This one has {facts}."
        )


def place(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Builds a global array. Each process copies its own devices' shards from its own `array`."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def to_host(tree: Any) -> Any:
    """Gathers the arrays into NumPy copies. All processes must call this together."""

    def fetch(array: jax.Array) -> np.ndarray:
        if not array.is_fully_addressable and not array.is_fully_replicated:
            array = jax.device_put(array, jax.NamedSharding(jax.sharding.get_mesh(), jax.P()))
        # Copy, because on the CPU a view would keep alive a buffer that the next step reuses.
        return np.array(array)

    return jax.tree.map(fetch, tree)


def _ask_for_cpu_devices(count: int) -> None:
    """Lets `--mesh` work on a machine with no accelerator, unless the number has been chosen already."""
    if jax.config.jax_num_cpu_devices < 0 and count > 1:  # type: ignore[attr-defined]
        jax.config.update("jax_num_cpu_devices", count)


def _cpu_collectives_on(host: str) -> contextlib.AbstractContextManager[Any]:
    """Gloo listens on whatever the machine's name resolves to, and JAX has no public setting for that."""
    from jaxlib import _jax

    bound = functools.partial(_jax.make_gloo_tcp_collectives, hostname=host)
    return mock.patch.object(_jax, "make_gloo_tcp_collectives", bound)
