"""TTGIR to LLVM IR for any target, and driving LLVM."""
