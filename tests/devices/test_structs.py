"""Python's reading of the kernels' structs."""

import ctypes
import re
import shutil
import subprocess

import pytest

from ntransformer.devices.cpu.library import HEADER, C
from ntransformer.devices.structs import Structs
from ntransformer.program.batch import PAGE_SIZE
from ntransformer.program.ops import Activation

SAMPLE = """
#include <stdint.h>
enum { COUNT = 3 };
typedef struct { int32_t a; double b; } Inner; // struct Commented { int x; };
typedef struct {
    int first, second;
    const float *const *table, plain;
    Inner inner[COUNT];
    uint32_t pair[2];
    int64_t wide;
    float last;
} Outer;
"""


@pytest.fixture
def sample(tmp_path):
    (tmp_path / "sample.h").write_text(SAMPLE)
    return tmp_path / "sample.h"


def test_sizes_and_offsets_are_the_compilers(sample):
    for header in (HEADER, sample):
        structs, claims = Structs([header]), ["#include <stddef.h>", f'#include "{header}"']
        names = re.findall(r"\} (\w+);", header.read_text())
        assert len(names) == header.read_text().count("typedef struct {")
        for name in names:
            struct = getattr(structs, name)
            facts = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
            for member, _ in struct._fields_:
                field = getattr(struct, member)
                facts.append(f"offsetof({name}, {member}) == {field.offset}")
                facts.append(f"sizeof((({name} *)0)->{member}) == {field.size}")
            claims += (f'_Static_assert({fact}, "{fact}");' for fact in facts)
        claims += (f'_Static_assert({k} == {v}, "{k}");' for k, v in structs.constants.items())
        command = [next(filter(shutil.which, ("cc", "gcc", "clang"))), "-fsyntax-only", "-xc", "-"]
        done = subprocess.run(command, input="\n".join(claims), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_kernels_share_the_programs_numbers():
    assert C.constants["PAGE_TOKENS"] == PAGE_SIZE
    assert {each: C.constants[each.name] for each in Activation} == {a: a for a in Activation}


def test_what_is_left_out_is_zero_and_a_wrong_name_is_an_error(sample):
    structs = Structs([sample])
    outer = structs.Outer(second=2, pair=(3, 4))
    assert (outer.first, outer.second, outer.table, outer.pair[:]) == (0, 2, None, [3, 4])
    with pytest.raises(AttributeError, match="third"):
        structs.Outer(third=1)
    with pytest.raises(AttributeError, match="no struct Commented"):
        structs.Commented()


@pytest.mark.parametrize("member", ["int (*rows)[2]", "char letter", "unsigned int count"])
def test_a_member_that_python_cannot_fill_is_refused(tmp_path, member):
    (tmp_path / "odd.h").write_text(f"struct Odd {{ {member}; }};")
    with pytest.raises(ValueError, match=re.escape(member)):
        Structs([tmp_path / "odd.h"]).Odd()
