"""AMD's instruction set: optimized LLVM IR with the `llvm.amdgcn` intrinsics.

`syntax` cuts the text into functions, blocks and tokens, and `decoder` walks them. The other modules register what each
instruction or intrinsic means. A value is a tuple of registers, one for each scalar in it, so shuffles cost nothing.
"""
