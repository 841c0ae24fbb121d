"""Content hashes of values, arrays and jaxprs. Saved fingerprints depend on their exact inputs."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from fracax import _kernels

# These primitives only call a nested jaxpr, so they are hashed as if it were inlined.
_CALL_PRIMITIVES = {
    *("jit", "closed_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call"),
}
_DEBUG_PRIMITIVES = {"debug_callback", "debug_print"}
_PLACEMENT_PARAM_SUFFIXES = ("sharding", "devices")


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_values(*values: object) -> str:
    """Hashes the `repr` of strings, numbers and nested built-in containers of them."""
    return digest_text(repr(values))


def digest_array(array: object) -> str:
    if isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    host_array = np.asarray(array, order="C")
    content_hash = hashlib.sha256(host_array.reshape(-1).view(np.uint8).data).hexdigest()
    return digest_values(host_array.shape, str(host_array.dtype), content_hash)


def digest_batches(batches: Iterable[object]) -> str:
    running_digest = ""
    for batch in batches:
        leaf_digests = [digest_array(leaf) for leaf in jax.tree.leaves(batch)]
        running_digest = digest_values(running_digest, leaf_digests)
    return running_digest


def digest_jaxpr(
    program: Jaxpr,
    opaque_objects: list[object],
    input_digests: list[str] | None = None,
) -> list[str]:
    """Returns one digest per output, of the operations and constants that it depends on.

    The digests are invariant to variable names, the order of independent equations, dead code and
    device placement.

    Args:
        program: The jaxpr to hash.
        opaque_objects: Receives each parameter that cannot be hashed, such as a Python callback.
        input_digests: One digest per input. By default the input's index, shape and dtype.
    """
    jaxpr: Any = getattr(program, "jaxpr", program)
    if input_digests is None:
        input_digests = [
            digest_values(index, variable.aval.shape, str(variable.aval.dtype))
            for index, variable in enumerate(jaxpr.invars)
        ]
    constant_digests = map(digest_array, getattr(program, "consts", ()))
    variable_digests = dict(zip(jaxpr.constvars, constant_digests, strict=True))
    variable_digests.update(zip(jaxpr.invars, input_digests, strict=True))

    def digest_atom(atom: Literal | Var) -> str:
        if isinstance(atom, Literal):
            return digest_values(digest_array(atom.val), str(getattr(atom.aval, "dtype", None)))
        return variable_digests[atom]

    # A side effect, such as a write to a reference, changes outputs without a data dependency.
    effect_digests: list[str] = []
    for equation in jaxpr.eqns:
        primitive_name, params = equation.primitive.name, equation.params
        if primitive_name in _DEBUG_PRIMITIVES:
            continue
        operand_digests = list(map(digest_atom, equation.invars))
        has_effect = any("Debug" not in type(effect).__name__ for effect in equation.effects)
        if primitive_name in _CALL_PRIMITIVES and not has_effect:
            callee = params.get("jaxpr", params.get("call_jaxpr"))
            output_digests = digest_jaxpr(callee, opaque_objects, operand_digests)
        elif portable_branch := _find_portable_kernel_branch(params):
            # The first operand is the branch index.
            output_digests = digest_jaxpr(portable_branch, opaque_objects, operand_digests[1:])
        else:
            equation_digest = _digest_equation(equation, operand_digests, opaque_objects)
            output_count = len(equation.outvars)
            output_digests = [
                digest_values(equation_digest, index) for index in range(output_count)
            ]
            if has_effect:
                effect_digests.append(equation_digest)
        variable_digests.update(zip(equation.outvars, output_digests, strict=True))

    output_digests = list(map(digest_atom, jaxpr.outvars))
    if effect_digests:
        return [digest_values(output_digest, effect_digests) for output_digest in output_digests]
    return output_digests


def _digest_equation(
    equation: JaxprEqn, operand_digests: list[str], opaque_objects: list[object]
) -> str:
    # The functions in a PRNG implementation are not opaque: its name, which is hashed, fixes them.
    serialized_params = [
        (name, _serialize_param(equation.params[name], [] if name == "impl" else opaque_objects))
        for name in sorted(equation.params)
        if not name.endswith(_PLACEMENT_PARAM_SUFFIXES)
    ]
    return digest_values(equation.primitive.name, operand_digests, serialized_params)


def _serialize_param(param: Any, opaque_objects: list[object]) -> object:
    """Converts an equation's parameter to a value whose `repr` is the same in every process."""
    if hasattr(param, "eqns"):
        return digest_jaxpr(param, opaque_objects)
    if isinstance(param, (tuple, list)):
        return [_serialize_param(item, opaque_objects) for item in param]
    if callable(param) or " at 0x" in repr(param):  # A memory address differs between processes.
        opaque_objects.append(param)
        return None
    return digest_array(param) if isinstance(param, (np.ndarray, jax.Array)) else repr(param)


def _find_portable_kernel_branch(params: Mapping[str, Any]) -> Jaxpr | None:
    """Returns the default branch if `params` belong to a `platform_dependent` in `_kernels`.

    The platform-specific branches are tested against it, and vary with the device count.
    """
    platforms = params.get("branches_platforms") or ()
    if None not in platforms:
        return None
    branches = params["branches"]
    sources = (getattr(branch, "jaxpr", branch).debug_info.func_src_info for branch in branches)
    is_fracax_kernel = any(_kernels.__path__[0] in source for source in sources)
    return branches[platforms.index(None)] if is_fracax_kernel else None
