"""Stored calibrations name ops by index, so each family's ops must stay where 0.1.0 had them."""

import zlib

import pytest

from ntransformer.program.ops import matrices, vectors
from tests.models.programs import program_of

RELEASED = {
    "glm4moe": (20, 0x0C7BA89E),
    "glm4moe-air": (20, 0xC3A5066C),
    "gpt-oss": (20, 0x2DBCF4A9),
    "gpt-oss-mxfp4": (20, 0x2DBCF4A9),
    "granite": (14, 0x5C8199F1),
    "granitemoe": (18, 0xE690F16C),
    "granitemoe-shared": (22, 0xD7C6F263),
    "mistral": (14, 0xA72092A0),
    "mistral3": (14, 0xA72092A0),
    "mixtral": (18, 0xE241A5B6),
    "qwen2": (16, 0xC672986B),
    "qwen2-merged": (16, 0x63A458A9),
    "qwen3": (16, 0xE3F8FFBE),
    "qwen3-windowed": (16, 0xE3F8FFBE),
    "qwen35": (23, 0xCC1C6BC1),
    "qwen35moe": (38, 0x22138609),
    "qwen35moe-merged": (38, 0x22138609),
    "qwen3moe": (20, 0x39509E5E),
}
"""The number of ops, and the checksum of `outline`, as that release traced them."""


def outline(program):
    weights = [[tensor.name for tensor in (*matrices(op), *vectors(op))] for op in program.ops]
    return weights, [(group.kind, group.layer, group.ops.stop) for group in program.groups]


@pytest.mark.parametrize("name", RELEASED)
def test_each_op_has_the_weights_that_it_had(converted, name):
    program = program_of(converted(name).file)
    assert (len(program.ops), zlib.crc32(repr(outline(program)).encode())) == RELEASED[name]
