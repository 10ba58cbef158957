"""The back end for NVIDIA GPUs, and their host tensor descriptors."""
