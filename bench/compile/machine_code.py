"""Registers, spills and instructions, from what the compilers dump."""

import collections
import importlib.util
import pathlib
import re
import subprocess

from bench.compile import traffic
from bench.compile.hlo import Module
from bench.compile.report import Kernel

_PTX_INSTRUCTION = re.compile(r"(?:^|[{;])\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)(?=[\s;])", re.MULTILINE)
_MOSAIC_GPU_SUFFIX = "_mosaic_gpu_kernel"
_TPU_REGISTER_BYTES = 8 * 128 * 4

# Mosaic GPU caches kernels by hash, so it dumps a kernel only the first time that a process compiles it.
_mosaic_gpu_kernels: dict[str, list[Kernel]] = {}


def find_ptxas() -> pathlib.Path | None:
    """The assembler that `jax[cuda13]` installs."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or ()
    return next((path for folder in folders for path in pathlib.Path(folder).glob("*/bin/ptxas")), None)


def _assemble(path: pathlib.Path, names: list[str], pallas: set[str], thunks: str) -> list[Kernel]:
    ptx = re.sub(r"//.*", "", path.read_text())
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    command = [str(find_ptxas()), "-v", "-arch", architecture, str(path), "-o", f"{path}.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kernels = []
    for name in names:
        code = ptx.partition(f".entry {name}(")[2].partition(".entry ")[0]
        facts = log.partition(f"entry function '{name}'")[2]
        shared = re.search(rf"kernel={name},.*shmem_bytes=(\d+)", thunks)
        kernels.append(
            Kernel(
                name=name,
                pallas=name in pallas,
                spill_bytes=int(re.findall(r"(\d+) bytes spill stores", facts)[0]),
                registers=int(re.findall(r"Used (\d+) registers", facts)[0]),
                shared_bytes=int(shared[1]) if shared else None,
                instructions=dict(collections.Counter(_PTX_INSTRUCTION.findall(code))),
                log=log,
            )
        )
    return kernels


def gpu_kernels(dump: pathlib.Path, module: Module, inspect: str) -> tuple[Kernel, ...]:
    instructions = [each for body in module.computations.values() for each in body.instructions.values()]
    calls = [each for each in instructions if each.opcode == "custom-call"]
    triton = {call.find(r'\bname = "(\w+)"') for call in calls if "xla.gpu.triton" in call.attributes}
    thunks = "".join(path.read_text() for path in dump.glob("*thunk_sequence.txt"))
    kernels: list[Kernel] = []
    fresh: list[Kernel] = []
    for path in sorted(dump.glob("*.ptx")):
        names = re.findall(r"\.entry (\w+)\(", path.read_text())
        if mosaic := [name for name in names if _MOSAIC_GPU_SUFFIX in name]:
            fresh += _assemble(path, mosaic, set(mosaic), thunks)
            continue
        # XLA numbers the kernels that share a name.
        pallas = {name for name in names if {name, re.sub(r"_+\d+$", "", name)} & triton}
        if wanted := {"all": names, "pallas": sorted(pallas), "none": []}[inspect]:
            kernels += _assemble(path, wanted, pallas, thunks)
    for call in calls:
        if digest := call.find(r'kernel_hash = "((?:[^"\\]|\\.)*)"'):
            source = call.find(r'op_name="([^"]*)"')
            named = [each for each in fresh if each.name.partition(_MOSAIC_GPU_SUFFIX)[0] in source]
            known = _mosaic_gpu_kernels.setdefault(digest, named or fresh)
            kernels += [each for each in known if inspect != "none" and each not in kernels]
    return tuple(kernels)


def tpu_kernels(dump: pathlib.Path, module: Module, inspect: str) -> tuple[Kernel, ...]:
    is_pallas = {launch.name: launch.pallas for launch in traffic.launches(module)}
    kernels = []
    for path in sorted(dump.glob("*static-per-bundle-utilization.txt")):
        name = re.sub(r"^\d+-|-\d+-final_hlo.*", "", path.name)
        if name not in is_pallas or not {"all": True, "pallas": is_pallas[name], "none": False}[inspect]:
            continue
        # A line of unit names, their capacities, and then for each bundle how many of each unit it uses.
        head, _, table = path.read_text().partition("== UTILIZATION:")
        units = head.splitlines()[1].replace(",", " ").split()
        bundles = [[int(cell) for cell in line.split()] for line in table.splitlines() if line.strip()]
        used = dict(zip(units, map(sum, zip(*bundles, strict=True)), strict=True))
        spill_bytes = used["VSTORE:SPILL"] * _TPU_REGISTER_BYTES
        kernels.append(Kernel(name, is_pallas[name], spill_bytes, instructions=used, bundles=len(bundles)))
    return tuple(kernels)
