"""GGUF bytes made by hand, so that they can be wrong."""

import struct

UINT32, STRING, ARRAY = 4, 8, 9


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name, value):
    """Bytes are taken as a value's encoding, type included."""
    if isinstance(value, int):
        value = struct.pack("<II", UINT32, value)
    elif isinstance(value, str):
        value = struct.pack("<I", STRING) + string(value)
    return string(name) + value


def array(kind, count, items=b""):
    return struct.pack("<IIQ", ARRAY, kind, count) + items


def tensor(name="w", sizes=(8,), code=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, code, offset)


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def build(keys=(), tensors=None, data=bytes(64), version=3):
    tensors = [tensor()] if tensors is None else tensors
    header = start(len(tensors), len(keys), version) + b"".join((*keys, *tensors))
    return header + bytes(-len(header) % 32) + data
