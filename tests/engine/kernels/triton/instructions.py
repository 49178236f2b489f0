"""Counts the instructions in a compiled kernel's main loop."""

import re
import subprocess
import tempfile


def loop_length(built):
    """The instructions of the innermost loop that uses tensor cores, which every thread runs once for each tile."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    labels, instructions, loops = {}, [], []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", line):
            instructions.append(instruction[1])
            target = re.search(r"BRA.*\((\.L\w+)\)", line)
            if target and target[1] in labels:
                loops.append(instructions[labels[target[1]] :])
    return min(len(loop) for loop in loops if any(name.endswith("MMA") for name in loop))


def per_weight(built):
    """The instructions that `_multiply` spends on each weight, the product's own included, by its tile's rows."""
    names = built.src.fn.arg_names
    rows, outputs, columns = (
        built.src.constants[names.index(name),] for name in ("BLOCK_ROWS", "BLOCK_OUTPUTS", "BLOCK")
    )
    threads = 32 * built.metadata.num_warps
    return {"rows": rows, "instructions": round(loop_length(built) * threads / (outputs * columns), 1)}
