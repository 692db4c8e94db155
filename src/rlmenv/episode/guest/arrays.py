"""This module turns arrays, series and frames into lists and dicts, since their own text leaves most of them out.

It knows them by their attributes, because importing their libraries would cost every worker.
"""

import math
from collections import deque
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

MAX_ELEMENTS = 10_000_000

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, deque, KeysView, ValuesView, ItemsView)
_CONVERTERS = ("to_pylist", "as_py", "to_dicts")  # pyarrow's arrays and tables, its scalars, and polars' frames.


def without_arrays(value: Any) -> Any:
    """Give `value` with each array in it as plain data. A value that holds no array comes back as the same object."""
    if type(value) in _SCALARS or isinstance(value, type):
        return value
    if is_array(value):
        return _plain_array(value)
    if isinstance(value, Mapping):
        fields = list(value.items())
    elif hasattr(value, "__dataclass_fields__"):
        fields = [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
    elif isinstance(value, SimpleNamespace):
        fields = list(vars(value).items())
    elif isinstance(value, _SEQUENCES):
        items = list(value)
        plain = [without_arrays(item) for item in items]
        if all(new is old for new, old in zip(plain, items, strict=True)):
            return value
        return next((kind(plain) for kind in (tuple, set, frozenset) if isinstance(value, kind)), plain)
    else:
        return value
    pairs = without_arrays(fields)
    return value if pairs is fields else dict(pairs)


def is_array(value: Any) -> bool:
    """Say whether `value` is an array, a series, an index, a frame, or an array's scalar."""
    kind = type(value)
    if any(hasattr(kind, name) for name in ("iloc", *_CONVERTERS)):
        return True
    return hasattr(kind, "shape") and hasattr(value, "dtype")


def _plain_array(array: Any) -> Any:
    if (size := math.prod(getattr(array, "shape", ()))) > MAX_ELEMENTS:
        raise ValueError(f"An array of {size:,} elements is too large to leave the REPL. Give the part that is wanted.")
    if hasattr(type(array), "iloc"):
        return _frame(array) if array.ndim == 2 else _series(array)
    return _elements(array)


def _series(series: Any) -> Any:
    values = _elements(series)
    return values if _only_counts(series.index) else _labelled(_elements(series.index), values)


def _frame(frame: Any) -> list[Any]:
    """Give one dict for each row. Row labels that say anything come first, as columns."""
    names, index = _elements(frame.columns), frame.index
    columns = [_elements(frame.iloc[:, number]) for number in range(len(names))]
    if not _only_counts(index):
        names = ["index" if name is None else name for name in index.names] + names
        columns = [_elements(index.get_level_values(level)) for level in range(index.nlevels)] + columns
    return [_labelled(names, list(row)) for row in zip(*columns, strict=True)]


def _only_counts(index: Any) -> bool:
    is_unnamed_integers = index.name is None and (index.dtype.kind in "iu" or not len(index))
    return is_unnamed_integers and index.tolist() == list(range(len(index)))


def _labelled(labels: list[Any], values: list[Any]) -> Any:
    """Give a dict, or a list of pairs if a label comes twice."""
    pairs = list(zip(labels, values, strict=True))
    return by_label if len(by_label := dict(pairs)) == len(pairs) else pairs


def _elements(array: Any) -> Any:
    if _library(array) == "pandas" and _library(array.dtype) == "numpy" and array.dtype.kind == "f":
        array = array.to_numpy()
    if _library(array) == "numpy":
        # `tolist` would give a time as a count of nanoseconds, and a short float with digits that it never had.
        if array.dtype.kind in "mM":
            array = array.astype(str)
        elif array.dtype.kind == "f" and array.dtype.itemsize != 8:
            array = array.astype(str).astype(float)
    if method := next((name for name in ("tolist", "to_list", *_CONVERTERS) if hasattr(type(array), name)), None):
        return _plain_element(getattr(array, method)())
    if hasattr(type(array), "toarray"):  # SciPy's sparse arrays.
        return _elements(array.toarray())
    return _elements(array.__array__()) if hasattr(type(array), "__array__") else array


def _plain_element(element: Any) -> Any:
    """Write times, periods and intervals as they read, and not as calls to their classes."""
    if type(element) in _SCALARS:
        return element
    if type(element) in (list, tuple):
        return type(element)(map(_plain_element, element))
    if type(element) is dict:
        return {key: _plain_element(item) for key, item in element.items()}
    if type(element).__name__ in ("NAType", "NaTType"):
        return None
    plain = without_arrays(element)
    return str(plain) if _library(plain) in ("pandas", "datetime", "decimal") else plain


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
