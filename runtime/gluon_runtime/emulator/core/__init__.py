"""The part of the emulator that belongs to no vendor.

An instruction set decodes its text into `code.Compute`, `code.Effect` and branches over `registers`, subclasses
`cohort.Cohort` for the state of its own units, and hands both to `grid.run_grid`. The core runs the lanes
(`interpreter`), holds the memories, tracks what happens before what (`clocks`) and words the reports.
"""
