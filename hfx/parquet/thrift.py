"""Thrift's compact protocol, in which Parquet keeps its metadata.

Thrift libraries need classes generated from one version of Parquet's definitions and drop the
fields that they do not know. This keeps every field, by number.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
_FIXED_WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8, UUID: 16}

# Field number to type and value. The value of a list is the type of its items, and the items.
Struct = dict[int, tuple[int, Any]]


def load(data: bytes) -> Struct:
    return _Reader(data).struct()


def dump(struct: Struct) -> bytes:
    out = bytearray()
    _write(out, STRUCT, struct)
    return bytes(out)


class _Reader:
    """A position in Thrift data."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def struct(self) -> Struct:
        fields: Struct = {}
        number = 0
        while header := self._take(1)[0]:
            step, kind = divmod(header, 16)
            number = number + step if step else self._value(I16)
            # The header of a boolean field holds its value.
            fields[number] = (kind, None if kind in (TRUE, FALSE) else self._value(kind))
        return fields

    def _value(self, kind: int) -> Any:
        if kind in (I16, I32, I64):
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind == BINARY:
            return self._take(self._varint())
        if kind == STRUCT:
            return self.struct()
        if kind in (LIST, SET):
            count, item = divmod(self._take(1)[0], 16)
            return item, [
                self._value(item) for _ in range(self._varint() if count == 15 else count)
            ]
        return self._take(_FIXED_WIDTHS[kind])

    def _varint(self) -> int:
        number = shift = 0
        while True:
            byte = self._data[self._position]
            self._position += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
            shift += 7

    def _take(self, count: int) -> bytes:
        self._position += count
        return self._data[self._position - count : self._position]


def _write(out: bytearray, kind: int, value: Any) -> None:
    if kind in (I16, I32, I64):
        out += varint((value << 1) ^ (value >> 63))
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
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)
