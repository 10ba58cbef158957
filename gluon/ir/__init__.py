"""TTGIR: types, operations, the builder, the verifier, its text, and the interface to back ends."""
