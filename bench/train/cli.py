"""The entry point: parses the command line, then imports the job."""

import importlib.util
import os
import sys
from collections.abc import Sequence

from bench.toolchain_env import keep_libtpu_offline
from bench.train import options


def main(argv: Sequence[str]) -> int:
    parser = options.parser()
    args = parser.parse_args(argv)
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        keep_libtpu_offline()
    try:
        _require("train", "jax", "optax", "tqdm")
        if args.plot:
            _require("bench", "matplotlib")
        from bench.train import job

        return job.run(args)
    except options.UsageError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " The same command resumes from the last checkpoint." if args.checkpoint else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130


def _require(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise options.UsageError(
            f"{', '.join(missing)} is missing. In the checkout: pip install '.[{extra}]'"
        )
