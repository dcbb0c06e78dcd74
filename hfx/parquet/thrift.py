"""Thrift's compact protocol, in which Parquet keeps its metadata.

Thrift libraries need classes generated from one version of Parquet's definitions and drop the
fields that they do not know. This keeps every field, by number.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
_FIXED_WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8, UUID: 16}
_BYTES = [bytes([number]) for number in range(256)]

# The numbers of fields in parquet.thrift, by the struct that they belong to.
FILE_VERSION, FILE_SCHEMA, FILE_ROWS, FILE_GROUPS, FILE_ENCRYPTION = 1, 2, 3, 4, 8
ELEMENT_TYPE, ELEMENT_REPETITION, ELEMENT_NAME, ELEMENT_CHILDREN = 1, 3, 4, 5
GROUP_CHUNKS, GROUP_RAW_SIZE, GROUP_OFFSET, GROUP_SIZE, GROUP_ORDINAL = 1, 2, 5, 6, 7
# An index is given by two fields: its offset, then its length.
CHUNK_OFFSET, CHUNK_META, CHUNK_OFFSET_INDEX, CHUNK_COLUMN_INDEX = 2, 3, 4, 6
META_TYPE, META_ENCODINGS, META_PATH, META_CODEC, META_VALUES = 1, 2, 3, 4, 5
META_RAW_SIZE, META_SIZE, META_DATA_OFFSET, META_DICTIONARY_OFFSET = 6, 7, 9, 11

# Field number to type and value. The value of a list is the type of its items, and the items.
Struct = dict[int, tuple[int, Any]]


class Encoded(bytes):
    """A list or struct as it was read. It takes little memory, and no time to write."""


def load(data: bytes, depth: int = 0) -> Struct:
    """With a `depth`, the lists and structs inside that many structs stay `Encoded`."""
    return _struct(data, 0, depth)[0]


def dump(struct: Struct) -> bytes:
    out = bytearray()
    _write_fields(out, struct)
    return bytes(out)


def items(struct: Struct, field: int) -> list[Struct]:
    """The structs in a field that is a list."""
    found: list[Struct] = struct[field][1][1]
    return found


def _struct(data: bytes, at: int, depth: int) -> tuple[Struct, int]:
    """Like `_value`, it also returns the position after what it has read."""
    fields: Struct = {}
    number = 0
    while header := data[at]:
        kind = header & 15
        number, at = (number + (header >> 4), at + 1) if header > 15 else _value(data, at + 1, I16)
        if kind <= FALSE:  # The header of a boolean field holds its value.
            value = None
        else:
            start = at
            value, at = _value(data, at, kind, depth - 1)
            if depth == 1 and kind in (LIST, STRUCT):
                value = Encoded(data[start:at])
        fields[number] = kind, value
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, depth: int = 0) -> tuple[Any, int]:
    if I16 <= kind <= I64:
        zigzag, at = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == STRUCT:
        return _struct(data, at, depth)
    if kind in (LIST, SET):
        count, item = divmod(data[at], 16)
        count, at = read_varint(data, at + 1) if count == 15 else (count, at + 1)
        items = []
        for _ in range(count):
            value, at = _value(data, at, item, depth)
            items.append(value)
        return (item, items), at
    size, at = read_varint(data, at) if kind == BINARY else (_FIXED_WIDTHS[kind], at)
    return data[at : at + size], at + size


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) >= 0x80:
        number |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | byte << shift, at + 1


def _write(out: bytearray, kind: int, value: Any) -> None:
    if I16 <= kind <= I64:
        out += varint((value << 1) ^ (value >> 63))
    elif type(value) is Encoded:
        out += value
    elif kind == BINARY:
        out += varint(len(value))
        out += value
    elif kind == STRUCT:
        _write_fields(out, value)
    elif kind in (LIST, SET):
        item, items = value
        out.append(min(len(items), 15) * 16 + item)
        if len(items) >= 15:
            out += varint(len(items))
        for each in items:
            _write(out, item, each)
    else:
        out += value


def _write_fields(out: bytearray, struct: Struct) -> None:
    previous = 0
    for number, (kind, value) in struct.items():
        if 0 < number - previous < 16:
            out.append((number - previous) * 16 + kind)
        else:
            out.append(kind)
            _write(out, I16, number)
        if kind not in (TRUE, FALSE):
            _write(out, kind, value)
        previous = number
    out.append(0)


def varint(number: int) -> bytes:
    if number < 0x80:
        return _BYTES[number]
    return _BYTES[number & 0x7F | 0x80] + varint(number >> 7)
