"""Counts kernel launches and memory traffic in the optimized HLO of an optimizer step."""

import functools
import math
import re
from typing import NamedTuple

import jax

from tests.helpers import apply_step

# These opcodes launch no kernel: they alias or regroup buffers, or select a branch.
NON_KERNEL_OPCODES = {
    "bitcast",
    "conditional",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
# Groups: name, result type, opcode, operand list.
INSTRUCTION_PATTERN = re.compile(r" +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)")


class Instruction(NamedTuple):
    name: str
    opcode: str
    output_bytes: int
    operands: list[str]  # For a parameter instruction, its parameter number.
    called_computation: str | None  # For a fusion, the name of the fused computation.


class StepCost(NamedTuple):
    kernel_count: int
    memory_passes: float  # Bytes read and written, divided by the bytes of the parameters.
    temporary_memory: float  # Temporary bytes, divided by the bytes of the parameters.


def compile_step(optimizer, params):
    """Compiles one step that donates the parameters and the state. `params` may be abstract."""
    jitted_step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    opt_state = jax.eval_shape(optimizer.init, params)
    return jitted_step.lower(params, opt_state, params).compile()


def count_type_bytes(hlo_type):
    """Returns the size of an HLO type such as `f32[8,4]`, or of a tuple of such types."""
    total_bytes = 0
    for bit_width, dimensions in re.findall(r"[a-z](\d*)\[([\d,]*)\]", hlo_type):
        element_bytes = int(bit_width or 8) // 8  # `pred` has no bit width in its name.
        element_count = math.prod(int(size) for size in re.findall(r"\d+", dimensions))
        total_bytes += element_bytes * element_count
    return total_bytes


def parse_hlo(hlo_text):
    """Returns each computation's instructions by name. The entry computation is "ENTRY"."""
    computations = {}
    for line in hlo_text.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            instructions = computations[line.split()[0]] = []
        elif match := INSTRUCTION_PATTERN.match(line):
            name, result_type, opcode, operand_text = match.groups()
            if opcode == "parameter":
                operands = [operand_text]
            else:
                operands = re.findall(r"%[^\s,]+", operand_text)
            call_match = re.search(r"calls=(%[^\s,]+)", line)
            called_computation = call_match[1] if call_match else None
            output_bytes = count_type_bytes(result_type)
            instructions.append(
                Instruction(name, opcode, output_bytes, operands, called_computation)
            )
    return computations


def count_operand_reads(fused_instructions, operand_index):
    """Returns how often a fusion reads an operand.

    That is once for each input of a `concatenate` that depends on the operand, and at least once.
    """
    dependent_names = set()
    read_count = 0
    for instruction in fused_instructions:
        use_count = sum(operand in dependent_names for operand in instruction.operands)
        is_parameter = instruction.opcode == "parameter"
        if use_count or (is_parameter and instruction.operands == [str(operand_index)]):
            dependent_names.add(instruction.name)
        if instruction.opcode == "concatenate":
            read_count += use_count
    return max(read_count, 1)


def count_in_place_saved_bytes(kernel, fused_instructions):
    """Returns the traffic that an in-place `dynamic-update-slice` avoids, or 0 for other kernels.

    Such a kernel writes only the slice, instead of reading and writing the whole array.
    """
    if not fused_instructions or fused_instructions[-1].opcode != "dynamic-update-slice":
        return 0
    slice_name = fused_instructions[-1].operands[1]
    (slice_bytes,) = (
        instruction.output_bytes
        for instruction in fused_instructions
        if instruction.name == slice_name
    )
    return 2 * kernel.output_bytes - slice_bytes


def select_kernels(instructions):
    return [
        instruction for instruction in instructions if instruction.opcode not in NON_KERNEL_OPCODES
    ]


def compute_step_cost(compiled_step, params):
    """Returns the `StepCost` of a GPU executable, or of a CPU executable without loops."""
    hlo_text = compiled_step.as_text()
    computations = parse_hlo(hlo_text)
    instructions = list(computations["ENTRY"])
    # Count each conditional's branch with the fewest kernels. The other branch runs only in the
    # first step or in rare steps.
    for branch_names in re.findall(r"branch_computations=\{(.*?)\}", hlo_text):
        branches = [computations[name] for name in branch_names.split(", ")]
        instructions += min(branches, key=lambda branch: len(select_kernels(branch)))

    bytes_by_name = {instruction.name: instruction.output_bytes for instruction in instructions}
    kernels = select_kernels(instructions)
    traffic_bytes = 0
    for kernel in kernels:
        fused_instructions = computations.get(kernel.called_computation, [])
        read_bytes = sum(
            bytes_by_name[operand] * count_operand_reads(fused_instructions, operand_index)
            for operand_index, operand in enumerate(kernel.operands)
        )
        saved_bytes = count_in_place_saved_bytes(kernel, fused_instructions)
        traffic_bytes += read_bytes + kernel.output_bytes - saved_bytes

    param_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params))
    temporary_bytes = compiled_step.memory_analysis().temp_size_in_bytes
    return StepCost(len(kernels), traffic_bytes / param_bytes, temporary_bytes / param_bytes)
