"""Finds which products of bytes an Arm processor has, and so how int8 weights and keys are laid out."""

from llvmlite import binding
from numba.core.registry import cpu_target

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_SUM_OF_PRODUCTS = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @sum(<16 x i8> %a, <16 x i8> %b) {{
  %wide_a = {extension} <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
"""


def _compiles_to(instruction: str, extension: str) -> bool:
    """LLVM infers these features from the processor's name and does not list them, so its output has to show them."""
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(_CPU, _FEATURES)
    return instruction in machine.emit_assembly(binding.parse_assembly(_SUM_OF_PRODUCTS.format(extension=extension)))


IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
HAS_SDOT = IS_ARM and _compiles_to("sdot", "sext")
HAS_SMMLA = HAS_SDOT and _compiles_to("usdot", "zext")  # Both belong to the feature i8mm.

# A panel of int8 holds this many adjacent inputs of one column, then those of the next: what one instruction sums.
INT8_RUN = 8 if HAS_SMMLA else 4 if HAS_SDOT else 2
INT8_STEP = 16 if HAS_SDOT else 2  # The inputs that a tile takes at once. A panel's depth is a multiple of it.
