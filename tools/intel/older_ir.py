"""Today's Triton IR, as the one release of Intel's back end that packages offer can read it."""

import re

_NEGATION = re.compile(r"%(\w+) = arith.negf (%\S+) : (\S+)")
_DESCRIPTOR = re.compile(r"(%\w+) = tt.make_tensor_descriptor (%\S+), \[(.*?)\], \[(.*?)\]")
_LOAD = re.compile(r"%(\w+) = tt.descriptor_load (%\w+)\[(.*?)\] : \S+ -> tensor<(\d+)x(\d+)x(\w+)>")


def downgraded(text):
    text = re.sub(r"ttg.barrier \w+", "gpu.barrier", text)
    return "\n".join(_with_block_pointers(_NEGATION.sub(_subtraction, text).splitlines()))


def _subtraction(negation):
    result, operand, kind = negation.groups()
    zero = "dense<-0.0>" if kind.startswith("tensor") else "-0.0"
    constant = f"%zero{result} = arith.constant {zero} : {kind}"
    return f"{constant}\n%{result} = arith.subf %zero{result}, {operand} : {kind}"


def _with_block_pointers(lines):
    """It predates descriptors. A block pointer says the same, and is what it turns into 2D block loads."""
    descriptors = {}
    for index, line in enumerate(lines):
        if made := _DESCRIPTOR.search(line):
            descriptors[made[1]] = (made[2], made[3].split(", "), made[4].split(", "))
        elif load := _LOAD.search(line):
            result, descriptor, offsets, rows, columns, dtype = load.groups()
            # Only a block pointer can say that a load is transposed.
            use = next(at for at in range(index + 1, len(lines)) if re.search(rf"%{result}\b", lines[at]))
            if transposed := re.search(rf"%(\w+) = tt.trans %{result} ", lines[use]):
                lines[use] = ""
            yield from _block_load(
                transposed[1] if transposed else result,
                *descriptors[descriptor],
                offsets.split(", "),
                [rows, columns],
                dtype,
                step=-1 if transposed else 1,
            )
        else:
            yield line


def _block_load(result, base, shape, strides, offsets, block, dtype, step):
    sizes = [f"%size{result}_{axis}" for axis in range(2)]
    for wide, narrow in zip(sizes, shape, strict=True):
        yield f"{wide} = arith.extsi {narrow} : i32 to i64"
    lists = ", ".join(f"[{', '.join(each[::step])}]" for each in (sizes, strides, offsets))
    kind, order = f"tensor<{'x'.join(block[::step])}x{dtype}>", ", ".join("10"[::step])
    yield f"%block{result} = tt.make_tensor_ptr {base}, {lists} {{order = array<i32: {order}>}} : <{kind}>"
    options = "boundaryCheck = array<i32: 0, 1>, padding = 1 : i32"
    yield f"%{result} = tt.load %block{result} {{{options}}} : !tt.ptr<{kind}>"
