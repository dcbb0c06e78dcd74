"""Cast values that are not nested, exactly or not at all."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (*TEXT_TYPES, pa.binary(), pa.large_binary(), pa.binary_view())


def cast_exactly(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ArrowInvalid for a value that would change. Only a narrower float may round.

    Arrow's safe cast alone makes 7 true, 1e300 infinite, and a timestamp its date.
    """
    source, types = array.type, pa.types
    if types.is_float16(source):  # Few kernels take it.
        return cast_exactly(array.cast(pa.float32()), target)
    if types.is_floating(target):
        if source in TEXT_TYPES:
            return _as_float(array.cast(pa.float64()), target)
        if types.is_floating(source) or types.is_integer(source):
            return _as_float(array, target)
    if types.is_integer(source) and types.is_decimal(target):
        array = array.cast(pa.decimal128(20))  # Or the type would have to fit, not the values.
    result = array.cast(target)
    if not _is_checked_by_arrow(source, target):
        _require(array, pc.equal(result.cast(array.type), array))
    return result


def _is_checked_by_arrow(source: pa.DataType, target: pa.DataType) -> bool:
    types = pa.types
    if source in _BYTES:  # Text is parsed. As an integer, "007" would lose its zeros.
        return not types.is_integer(target)
    return bool(
        target in TEXT_TYPES
        or all(types.is_integer(each) or types.is_decimal(each) for each in (source, target))
    )


def _as_float(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_floating(array.type):
        result = array.cast(target)
        if target.bit_width < array.type.bit_width:
            _require(array, pc.equal(pc.is_inf(result.cast(array.type)), pc.is_inf(array)))
        return result
    result = array.cast(pa.float64(), safe=False).cast(target)
    low, high = pc.min_max(array).as_py().values()
    if max(-(low or 0), high or 0) > 2 ** (np.finfo(f"float{target.bit_width}").nmant + 1):
        floats = result.cast(pa.float64())
        # What a float beyond the integers' range is cast back to depends on the processor.
        end = 2.0 ** (array.type.bit_width - pa.types.is_signed_integer(array.type))
        is_inside = pc.and_(pc.is_finite(floats), pc.less(floats, end))
        _require(array, pc.and_(is_inside, pc.equal(floats.cast(array.type, safe=False), array)))
    return result


def _require(array: pa.Array, is_same: pa.Array) -> None:
    if is_same.false_count:
        raise pa.ArrowInvalid(f"{array[pc.index(is_same, False).as_py()]!s:.60} would change")
