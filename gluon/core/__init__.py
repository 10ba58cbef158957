"""Data types, source locations and errors."""
