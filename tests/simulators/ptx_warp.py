"""Runs one warp's PTX registers, branches and arithmetic in NumPy. Memory is modelled in `ptx_program`."""

import dataclasses
import functools
import re

import jax.numpy as jnp
import numpy as np

LANES = np.arange(32)
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES = {
    **{f"{kind}{8 * size}": UNSIGNED[size] for kind in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{"f16": np.dtype("f2"), "f32": np.dtype("f4"), "bf16": np.dtype(jnp.bfloat16), "pred": np.dtype(bool)},
}
U32, S32, U64, PRED = (TYPES[name] for name in ("u32", "s32", "u64", "pred"))
_FINISHED = 1 << 30
_ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda a: a,
    "div": lambda a, b: (a / b).astype(a.dtype),
    "ex2": np.exp2,
    "lg2": np.log2,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": lambda a: 1 / a,
    "rem": np.fmod,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


@dataclasses.dataclass(frozen=True)
class Instruction:
    guard: str | None  # a predicate register, after "!" if it is negated
    op: list[str]  # the name and its modifiers
    args: list[str]

    @property
    def type(self):
        return TYPES.get(self.op[-1])


@dataclasses.dataclass(frozen=True)
class Code:
    parameters: list[str]
    threads: int
    instructions: list[Instruction]
    labels: dict[str, int | list[str]]  # a place in the code, or a jump table


def split(text):
    """Splits `text` at the commas that are outside all brackets."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text) if part.strip()]


@functools.cache
def names(vector):
    return split(vector.strip("{} "))


def parse(ptx):
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
    head, body = ptx[ptx.index(".entry") : ptx.index("$L__func_end0")].split("{", 1)
    # Every inlined barrier wait uses the same two labels, in a scope of its own.
    body = re.sub(
        r"(?s)LAB_WAIT:.*?DONE:", lambda wait: re.sub("LAB_WAIT|DONE", rf"\g<0>{wait.start()}", wait[0]), body
    )
    instructions, labels = [], {}
    for statement in body.split(";"):
        text = " ".join(statement.split()).lstrip("{} ")
        while label := re.match(r"([$\w]+):(?!:)", text):
            text = text[label.end() :].lstrip("{} ")
            is_table = text.startswith(".branchtargets")
            labels[label[1]] = split(text.partition(" ")[2]) if is_table else len(instructions)
        if text and not text.startswith("."):
            guard, op, args = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
            instructions.append(Instruction(guard, op.split("."), split(args)))
    threads = int(re.search(r"maxntid (\d+)", head)[1])
    return Code(re.findall(r"\w+_param_\d+", head), threads, instructions, labels)


class Warp:
    """Registers hold bit patterns, one for each lane. An instruction `name` is the method `do_name`."""

    def __init__(self, code, symbols, program, index):
        self.code, self.symbols, self.index = code, symbols, index
        special = {"tid.x": LANES + 32 * index, "laneid": LANES, "ctaid.x": program, "ntid.x": code.threads}
        special |= {"tid.y": 0, "tid.z": 0, "ntid.y": 1, "ntid.z": 1}
        self.registers = {f"%{name}": np.full(32, value, U32) for name, value in special.items()}
        self.counters = np.zeros(32, int)
        self.active = np.ones(32, bool)

    def run(self):
        """Yields True after any step that another warp may be waiting for, and False while it is blocked."""
        while (counter := self.counters.min()) != _FINISHED:
            instruction = self.code.instructions[counter]
            self.active = self.counters == counter
            self.counters[self.active] += 1
            if instruction.guard:
                self.active &= self.get(instruction.guard, PRED)
            if self.active.any():
                name = instruction.op[0]
                method = self._elementwise if name in _ELEMENTWISE else getattr(self, f"do_{name}")
                if instruction.op[-1] == "f32x2":
                    self._on_each_half(method, instruction)
                else:
                    yield from method(instruction) or ()

    def _on_each_half(self, method, i):
        """Runs one of Blackwell's instructions on pairs of f32 as two ordinary instructions."""
        pairs = [self.get(operand, U64).view(U32).reshape(32, 2) for operand in i.args[1:]]
        sources = [f"%source{index}" for index in range(len(pairs))]
        for half in (0, 1):
            self.registers |= {name: pair[:, half] for name, pair in zip(sources, pairs, strict=True)}
            method(Instruction(None, [*i.op[:-1], "f32"], [f"%half{half}", *sources]))
        self.put(i.args[0], self.gather("{%half0, %half1}", U32).view(U64)[:, 0])

    def get(self, operand, dtype):
        if operand.startswith("!"):
            return ~self.get(operand[1:], dtype)
        if (bits := self.registers.get(operand)) is None:
            if operand.startswith("%"):  # An unwritten register is all ones, which is NaN as a float.
                value = -1
            elif operand in self.symbols:
                value = self.symbols[operand]
            else:
                value = int(operand.replace("0f", "0x", operand.startswith("0f")).rstrip("U"), 0)
            bits = np.full(32, value % 2**64, U64)
        return bits.astype(bool) if dtype == PRED else bits.astype(UNSIGNED[dtype.itemsize]).view(dtype)

    def put(self, register, values):
        bits = np.ascontiguousarray(values).view(UNSIGNED[values.itemsize])
        self.registers[register] = np.where(self.active, bits, self.registers.get(register, bits))

    def sources(self, instruction):
        return [self.get(operand, instruction.type) for operand in instruction.args[1:]]

    def uniform(self, operand, dtype=U32):
        return int(self.get(operand, dtype)[self.active][0])

    def addresses(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return self.get(base.strip(), U64).astype(np.int64) + int(offset or 0)

    def gather(self, vector, dtype):
        """Returns a vector of registers as `[lanes, registers]`."""
        return np.stack([self.get(name, dtype) for name in names(vector)], 1)

    def scatter(self, vector, values):
        for name, column in zip(names(vector), values.T, strict=True):
            self.put(name, column)

    def _elementwise(self, i):
        if not i.op[-1].endswith("x2"):
            return self.put(i.args[0], _ELEMENTWISE[i.op[0]](*self.sources(i)))
        pairs = [self.get(operand, U32).view(TYPES[i.op[-1][:-2]]) for operand in i.args[1:]]
        return self.put(i.args[0], _ELEMENTWISE[i.op[0]](*pairs).view(U32))

    def do_bra(self, i):
        self.counters[self.active] = self.code.labels[i.args[0]]

    def do_brx(self, i):
        self.counters[self.active] = self.code.labels[self.code.labels[i.args[1]][self.uniform(i.args[0])]]

    def do_ret(self, i):
        self.counters[self.active] = _FINISHED

    def do_mov(self, i):
        target, source = i.args
        if i.type == PRED:
            return self.put(target, self.get(source, PRED))
        target_part, source_part = (UNSIGNED[i.type.itemsize // len(names(side))] for side in i.args)
        return self.scatter(target, self.gather(source, source_part).view(target_part))

    def do_cvt(self, i):
        values = self.sources(i)
        if "sat" in i.op:
            values = [np.nan_to_num(np.clip(values[0], 0, 1))]
        # Of a packed pair, the first source goes in the upper half.
        packed = np.stack(values[::-1], 1).astype(TYPES[i.op[-2].removesuffix("x2")])
        self.put(i.args[0], packed.view(UNSIGNED[packed.itemsize * len(values)])[:, 0])

    def do_mul(self, i):
        a, b = (self.get(operand, i.type) for operand in i.args[1:3])
        if "wide" in i.op:
            a = a.astype(f"{i.type.kind}{2 * i.type.itemsize}")
        if "hi" in i.op:
            product = (a.astype(object) * b.astype(object) >> 8 * i.type.itemsize).astype(i.type)
        else:
            product = a * b
        self.put(i.args[0], product + self.get(i.args[3], product.dtype) if i.op[0] == "mad" else product)

    do_mad = do_mul

    def do_fma(self, i):
        a, b, c = self.sources(i)
        exact = a.astype(np.float64) * b + c
        nearest = exact.astype(i.type)
        self.put(
            i.args[0], np.where("rm" in i.op and nearest > exact, np.nextafter(nearest, -np.inf), nearest)
        )

    def do_max(self, i):
        keeps_nan = "NaN" in i.op
        self.put(i.args[0], getattr(np, f"{i.op[0]}imum" if keeps_nan else f"f{i.op[0]}")(*self.sources(i)))

    do_min = do_max

    def do_shl(self, i):
        value, places = self.get(i.args[1], i.type), self.get(i.args[2], U32).astype(i.type)
        self.put(i.args[0], value << places if i.op[0] == "shl" else value >> places)

    do_shr = do_shl

    def do_shf(self, i):
        low, high, places = (source.astype(U64) for source in self.sources(i))
        both, places = high << 32 | low, places % 32 if "wrap" in i.op else np.minimum(places, 32)
        self.put(i.args[0], (both << places >> 32 if i.op[1] == "l" else both >> places).astype(U32))

    def do_bfe(self, i):
        bits, first, length = 8 * i.type.itemsize, int(i.args[2]), int(i.args[3])
        self.put(i.args[0], self.get(i.args[1], i.type) << (bits - first - length) >> (bits - length))

    def do_prmt(self, i):
        both = np.stack(self.sources(i)[:2], 1).view(np.uint8)
        chosen = [self.uniform(i.args[3]) >> 4 * place & 15 for place in range(4)]
        self.put(i.args[0], np.ascontiguousarray(both[:, chosen]).view(U32)[:, 0])

    def do_setp(self, i):
        a, b = (self.get(operand, i.type) for operand in i.args[1:3])
        test, unordered = i.op[1], (a != a) | (b != b)
        if test in ("nan", "num"):
            holds = unordered == (test == "nan")
        else:
            holds = np.where(unordered, test.endswith("u"), getattr(a, f"__{test[:2]}__")(b))
        self.put(i.args[0], _ELEMENTWISE[i.op[2]](holds, self.get(i.args[3], PRED)) if i.args[3:] else holds)

    def do_selp(self, i):
        self.put(i.args[0], np.where(self.get(i.args[3], PRED), *self.sources(i)[:2]))

    def do_elect(self, i):
        self.put(i.args[0].split("|")[1], np.equal(LANES, self.active.argmax()))

    def do_shfl(self, i):
        assert self.active.all()
        values, lanes = self.sources(i)[:2]
        self.put(i.args[0], values[{"bfly": LANES ^ lanes, "idx": lanes}[i.op[2]]])
