"""NVRTC accepts the kernels for every supported card. This needs no GPU."""

import functools
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ntransformer.devices.cuda import attention
from ntransformer.devices.cuda.gpu import KERNEL_FOLDER, Kernel, Traits
from ntransformer.devices.cuda.lowering import Lowering, kernels_for
from ntransformer.devices.cuda.step import NARROW_ROWS, TILE_ROWS, WIDE_ROWS, Sections, Shape
from ntransformer.formats import quant
from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.synth.shapes import SHAPES, describe
from ntransformer.planning import lending
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Attention, Index
from tests.devices.programs import transformer
from tests.emulation.gpu import MOST_GRID
from tests.models.programs import program_of, with_head
from tests.models.seeded import recipes, write_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

CARDS = {
    80: Traits("A100", 108, 163 << 10, dependent_launch=False),
    86: Traits("RTX 3090", 82, 99 << 10, dependent_launch=False),
    89: Traits("RTX 4090", 128, 99 << 10, dependent_launch=False),
    90: Traits("H100", 132, 227 << 10, dependent_launch=True),
    120: Traits("RTX 5090", 170, 99 << 10, dependent_launch=True),
}
NEWER = {"qwen4-35b-a3b": "f16", "gemma4-26b-a4b": "f16", "glm-4.7-flash": "q8_0"}
NEWER |= {"inkling-2-mini": "f16"}
"""Real shapes with kernels of their own, each with a type of KV."""


@functools.cache
def family_programs():
    """Between them they have experts, of both kinds of type, and recurrent layers."""
    with tempfile.TemporaryDirectory() as folder:
        source = write_checkpoint(Path(folder) / "checkpoint", recipes()["qwen35moe"])
        paths = [convert(source, Path(folder) / f"{type}.gguf", type) for type in ("f16", "q8_0")]
        return [program_of(open_model(path)) for path in paths]


@functools.cache
def variants(arch):
    kernels, rng = set(), np.random.default_rng(0)
    for program in family_programs():
        kernels |= kernels_for(program, Capacity(512, 64, 8, 4096, 512), CARDS[arch])
    shapes = [(type, 128, "f16") for type in quant.SUPPORTED] + [(quant.Q8_0, 64, "q8_0")]
    for type, head_size, kv_type in shapes:
        program, _ = transformer(rng, type, layers=1, head_size=head_size)
        kernels |= kernels_for(program, Capacity(512, 64, 8, 4096, 512, kv_type), CARDS[arch])
    for name, kv_type in NEWER.items():
        model = describe(name, "q4_k_m", layers=12)
        program = program_of(model)
        found = kernels_for(program, Capacity(512, 64, 8, 4096, 512, kv_type), CARDS[arch])
        kernels |= {kernel for kernel in found if not kernel.name.startswith("mat")}
    return sorted(kernels, key=repr)


def one_of_each_file(kernels):
    """A file that no program's step launches takes no macros."""
    by_name = {kernel.name: kernel for kernel in kernels}
    return [by_name.get(path.stem, Kernel(path.stem)) for path in KERNEL_FOLDER.glob("*.cu")]


def cover(kernels):
    """A few variants among which each file has each value of each of its macros."""
    traits = {kernel: {(kernel.name, define) for define in kernel.defines} for kernel in kernels}
    missing, chosen = set().union(*traits.values()), []
    while missing:
        chosen.append(max(kernels, key=lambda kernel: len(traits[kernel] & missing)))
        missing -= traits[chosen[-1]]
    return chosen


def assert_all_compile(kernels, arch):
    from ntransformer.devices.cuda.compiler import compile_kernel

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda kernel: compile_kernel(kernel, arch), kernels)
        for kernel, cubin in zip(kernels, cubins, strict=True):
            assert cubin.startswith(b"\x7fELF"), kernel
            assert kernel.name.encode() in cubin, kernel


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", NEWER)
def test_attention_fits_in_a_geforce_cards_shared_memory(name, kv_type):
    program, card = program_of(describe(name, "q4_k_m", layers=6)), CARDS[86]
    capacity = Capacity(512, 64, 8, 4096, 512, kv_type)
    for op in (op for op in program.ops if isinstance(op, Attention | Index)):
        for rows in TILE_ROWS[: None if attention.takes_tall_tiles(program) else -1]:
            launches = attention.launches(op, Shape(1, 1, 1, rows), 1, b"", capacity, card)
            assert 0 < max(each.shared_bytes for each in launches) <= card.shared_bytes


@pytest.mark.parametrize("name", SHAPES)
def test_every_launch_of_a_real_shape_fits_a_geforce_card(name):
    """The emulation checks the same, but only at sizes that it can run."""
    model, card = describe(name, "q4_k_m", layers=12), CARDS[86]
    program = with_head(model) if model.shape.draft_head else program_of(model)
    capacity = Capacity(max(lending.WIDE_ROWS), 256, 8, 131_072, 8192)
    lowering, addresses = Lowering(program, capacity, card, 1 << 30), defaultdict(lambda: 1 << 20)
    for rows in (1, 8, 37, capacity.rows):
        tile_rows = NARROW_ROWS if rows == 1 else WIDE_ROWS
        tiles = -(-rows // (tile_rows // lowering.group))
        shape = Shape(rows, min(rows, capacity.outputs), tiles, tile_rows, rows <= 8, walks=1)
        sections = Sections.of(shape, [table.row_bytes for table in program.tables])
        for launch in lowering.launches(program.every_op, addresses, shape, sections):
            assert launch.shared_bytes <= card.shared_bytes, launch.kernel
            assert all(0 < n <= most for n, most in zip(launch.grid, MOST_GRID, strict=True))


def test_the_files_with_the_most_ptx_compile():
    """The emulation builds the others too, but with its own ptx.cuh."""
    names = ("attention", "matmul_narrow", "matvec", "nvme_read")
    chosen = [kernel for kernel in one_of_each_file(variants(86)) if kernel.name in names]
    assert len(chosen) == len(names)
    assert_all_compile(chosen, 86)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CARDS)
def test_every_architecture(arch):
    """Each compiles every file and its share of the variants, so each type is compiled by one."""
    share = cover(variants(86))[list(CARDS).index(arch) :: len(CARDS)]
    assert_all_compile(list({*share, *one_of_each_file(variants(arch))}), arch)
