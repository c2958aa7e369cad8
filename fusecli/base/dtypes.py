"""The element types of safetensors, and how NumPy and torch name them."""

from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str
    bits: int
    kind: Literal["float", "integer", "text", "unsupported", "object"]
    storage: str  # a NumPy type of the same size, which holds the bits where NumPy lacks the type
    common_name: str

    @property
    def itemsize(self) -> int:
        return self.bits // 8


F64 = DType("F64", 64, "float", "f8", "float64")
F32 = DType("F32", 32, "float", "f4", "float32")
F16 = DType("F16", 16, "float", "f2", "float16")
BF16 = DType("BF16", 16, "float", "i2", "bfloat16")
F8_E4M3 = DType("F8_E4M3", 8, "float", "i1", "float8_e4m3fn")
F8_E5M2 = DType("F8_E5M2", 8, "float", "i1", "float8_e5m2")
BOOL = DType("BOOL", 8, "integer", "?", "bool")
TEXT = DType("TEXT", 0, "text", "", "text")
OBJECT = DType("object", 0, "object", "", "object")

_ALL = [
    *(F64, F32, F16, BF16, F8_E4M3, F8_E5M2, BOOL),
    *(DType(f"I{8 * size}", 8 * size, "integer", f"i{size}", f"int{8 * size}") for size in (1, 2, 4, 8)),
    *(DType(f"U{8 * size}", 8 * size, "integer", f"u{size}", f"uint{8 * size}") for size in (1, 2, 4, 8)),
    DType("C64", 64, "unsupported", "c8", "complex64"),
    DType("F8_E8M0", 8, "unsupported", "i1", "float8_e8m0fnu"),
    DType("F8_E4M3FNUZ", 8, "unsupported", "i1", "float8_e4m3fnuz"),
    DType("F8_E5M2FNUZ", 8, "unsupported", "i1", "float8_e5m2fnuz"),
    DType("F6_E2M3", 6, "unsupported", "", "float6_e2m3"),
    DType("F6_E3M2", 6, "unsupported", "", "float6_e3m2"),
    DType("F4", 4, "unsupported", "", "float4"),
]
BY_NAME = {dtype.name: dtype for dtype in _ALL}
I64, U8 = BY_NAME["I64"], BY_NAME["U8"]
_BY_COMMON_NAME = {dtype.common_name: dtype for dtype in _ALL}


def from_common_name(name: str) -> DType:
    """The type that NumPy and torch call `name`. Types that safetensors lacks can be listed but not read."""
    # NumPy saves bfloat16 and the 8-bit floats as voids, which are then features that can't be read.
    is_numeric = name.startswith(("float", "complex")) or name in ("void8", "void16")
    kind: Literal["unsupported", "object"] = "unsupported" if is_numeric else "object"
    return _BY_COMMON_NAME.get(name) or DType(name, 0, kind, "", name)
