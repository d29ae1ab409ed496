"""Environment that must be set before JAX is imported. This module does not import it."""

import importlib.util
import os

# With these, libtpu compiles for any TPU without asking a cloud metadata server what it runs on.
LIBTPU_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def keep_libtpu_offline() -> None:
    """Where libtpu is installed, use it as a compiler only."""
    if importlib.util.find_spec("libtpu") is not None:
        os.environ.update(LIBTPU_OFFLINE)
