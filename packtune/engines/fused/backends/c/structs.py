"""Reads the kernels' structs and function signatures from the C source, which alone declares them.

It knows only plain declarations: scalars, pointers, nested structs, and arrays of a fixed length.
"""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# On a foreign disk, a Mac keeps a binary ._NAME beside a file.
_FILES = sorted(Path(__file__).parent.glob("[a-z]*.[ch]"))
SOURCE = "".join(path.read_text("utf-8") for path in _FILES)
_CODE = re.sub(r"(?s)/\*.*?\*/|const ", "", SOURCE)
_CONSTANTS = dict(re.findall(r"#define (\w+) (\d+)\n", _CODE))
_BODIES = {name: body for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", _CODE)}
_SCALARS = {"void": None, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
_DTYPES = {"float": torch.float32, "double": torch.float64, "int64_t": torch.int64}
_DTYPES |= {"uint8_t": torch.bool, "int32_t": torch.int32}


def constant(name: str) -> int:
    return int(_CONSTANTS[name])


@cache
def struct_type(name: str) -> Any:
    """The ctypes class of a struct. Its `pointees` give the C type that each pointer points to."""
    fields, pointees = {}, {}
    for kind, declarators in re.findall(r"(\w+) ([^;]+);", _BODIES[name]):
        for star, field, length in re.findall(r"(\*?)(\w+)(?:\[(.*?)\])?", declarators):
            fields[field] = ctypes.c_void_p if star else _SCALARS.get(kind) or struct_type(kind)
            if star:
                pointees[field] = kind
            if length:
                terms = (_CONSTANTS.get(each, each) for each in length.split(" + "))
                fields[field] *= sum(map(int, terms))
    members = {"_fields_": list(fields.items()), "names": list(fields), "pointees": pointees}
    return type(name, (ctypes.Structure,), members)


def struct(name: str, **values: Any) -> Any:
    """Build a struct. A pointer takes a tensor, an array, a struct or None, and keeps it alive."""
    made = struct_type(name)()
    for field, value in values.items():
        assert field in made.names, field
        if field in made.pointees and isinstance(value, ctypes.Structure | ctypes.Array):
            value = ctypes.addressof(value)
        elif field in made.pointees and value is not None:
            tensor = torch.as_tensor(value)
            value = address(tensor, _DTYPES.get(made.pointees[field], tensor.dtype))
        setattr(made, field, value)
    made.kept_alive = values
    return made


def struct_array(structs: list[Any]) -> Any:
    """Copy structs to lie side by side, and keep alive what they point to."""
    made = (type(structs[0]) * len(structs))(*structs)
    made.kept_alive = structs
    return made


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.is_contiguous()
    assert tensor.dtype == dtype
    return tensor.data_ptr()


def declare_functions(kernel: ctypes.CDLL) -> None:
    """Give ctypes the signature of each function that this kernel exports."""
    for result, name, parameters in re.findall(r"(?m)^(void|int64_t) (\w+)\(([^)]*)\)", _CODE):
        if function := getattr(kernel, name, None):
            function.restype = _SCALARS[result]
            function.argtypes = [_argument(*x) for x in re.findall(r"(\w+) (\*?)\w+", parameters)]


def _argument(kind: str, star: str) -> Any:
    if not star:
        return _SCALARS[kind]
    return ctypes.POINTER(struct_type(kind)) if kind in _BODIES else ctypes.c_void_p
