"""NVIDIA's instruction set. `parser` and `decoder` read the text; each other module adds a family of instructions."""
