"""The networks' operations. Each package has a plain reference and tuned implementations.

An implementation is a module with a function `apply`, and optionally the predicates `is_supported`
and `is_practical`. An impractical one runs only if a user names it. The package's `OPERATION` lists
it for some platforms. The package's one function then dispatches to it, and autotuning and the
shared test compare it with the reference.
"""

from ieam_jax.kernels.operation import Settings, autotune, check_implementation, use_settings

__all__ = ["Settings", "autotune", "check_implementation", "use_settings"]
