"""The entry point, and the only place where errors become exit codes."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence

from ieam_jax.cli import parser
from ieam_jax.errors import UserError
from ieam_jax.runtime import allocator


def main(argv: Sequence[str] | None = None) -> int:
    status = 1
    try:
        args = parser.parse_arguments(sys.argv[1:] if argv is None else argv)
        allocator.retain_freed_memory()
        args.run(args)
        return 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        if agreed := getattr(stop, "signal_number", None):
            return 128 + agreed
        status = 128 + signal.SIGINT
    except Exception:
        if not _has_joined_hosts():
            raise
        traceback.print_exc()
    if _has_joined_hosts():  # An orderly exit would wait for hosts that are waiting for this one.
        os._exit(status)
    return status


def _has_joined_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


if __name__ == "__main__":
    sys.exit(main())
