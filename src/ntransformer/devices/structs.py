"""Kernel arguments, declared once: Python reads the structs from the kernels' own sources.

A struct that Python fills may hold pointers, the scalars below, other such structs, and arrays of
those. It is plain C: `typedef struct { ... } Name;` or `struct Name { ... };`.
"""

import ctypes
import re
from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType
from typing import Any

_SCALARS = MappingProxyType(
    {
        "int": ctypes.c_int32,
        "int32_t": ctypes.c_int32,
        "u32": ctypes.c_uint32,
        "uint32_t": ctypes.c_uint32,
        "int64_t": ctypes.c_int64,
        "u64": ctypes.c_uint64,
        "float": ctypes.c_float,
        "double": ctypes.c_double,
    }
)
_STRUCT = re.compile(r"struct\s+(?:alignas\(\d+\)\s+)?(\w*)\s*\{([^{}]*)\}\s*(\w*);")
_CONSTANT = re.compile(r"\b([A-Z][A-Z_0-9]*) = (\d+)\s*[,;}]")
_MEMBER = re.compile(r"([\s*]*)(\w+)(?:\[(\w+)\])?")


class Structs:
    """Each struct is an attribute: a `ctypes.Structure`, in which a pointer is an address.

    Fill one by keyword. A name that the struct lacks is an error, and what is left out is zero.
    """

    def __init__(self, sources: Iterable[Path]) -> None:
        text = re.sub(r"//.*", "", "\n".join(path.read_text("utf-8") for path in sources))
        self.constants = {name: int(value) for name, value in _CONSTANT.findall(text)}
        """Those that are given as a plain number."""
        self._bodies = {tag or name: body for tag, body, name in _STRUCT.findall(text)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._bodies:
            raise AttributeError(f"the kernels declare no struct {name}")
        lines = self._bodies[name].replace("const ", "").split(";")[:-1]
        fields = [field for line in lines for field in self._fields(line.strip())]
        setattr(self, name, type(name, (ctypes.Structure,), {"__slots__": (), "_fields_": fields}))
        return getattr(self, name)

    def _fields(self, line: str) -> Iterable[tuple[str, Any]]:
        base, members = re.split(r"\b", line, maxsplit=2)[1:]
        for member in members.split(","):
            match = _MEMBER.fullmatch(member)
            if match is None or not ("*" in match[1] or base in _SCALARS or base in self._bodies):
                raise ValueError(f"Python cannot fill the member {line!r}")
            stars, name, count = match.groups()
            kind: Any = ctypes.c_void_p if "*" in stars else _SCALARS.get(base)
            kind = kind or getattr(self, base)
            yield name, kind * int(self.constants.get(count, count)) if count else kind
