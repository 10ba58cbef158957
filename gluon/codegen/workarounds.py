"""Every fault of LLVM, an assembler, a driver or a chip that we work around.

The code that applies a workaround names its entry: it reads `setting`, or says "See workarounds.NAME" in a comment
where the remedy is code. So a search for the name finds all that can go with the affected versions.
tests/codegen/test_workarounds.py checks that the two sides agree.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workaround:
    fault: str
    remedy: str
    affects: str  # the tool or chip, and the versions that need the remedy
    source: str  # a tracker's number, a manual's section, or where we saw it
    setting: str = ""  # the flag or feature, if the remedy is one


# LLVM, for every target

SLSR_SPLITS_WRAPPING_SUMS = Workaround(
    fault="Straight-line strength reduction turns p + sext(a + d) into p + sext(a) + sext(d), though the sum may wrap.",
    remedy="Turn the pass off. Its search also takes time that grows with the square of the number of addresses.",
    affects="LLVM 22",
    source="Wrong results from random programs on an H200",
    setting="-opt-disable=slsr",
)
OFFSETS_LEAVE_TRUNCATIONS = Workaround(
    fault="Address splitting turns p + sext(trunc(a + 4)) into p + sext(trunc(a)) + 4, though the narrow sum may wrap.",
    remedy="After optimization, freeze each truncated sum that is part of an index. The pass stops at a freeze.",
    affects="LLVM 22",
    source="Wrong results from random programs on an H100",
)
PASSES_TAKE_QUADRATIC_TIME = Workaround(
    fault="Some passes take time that grows with the square of the additions, accesses or branches in a function.",
    remedy="Compile a kernel that has very many of them without those passes, in a process of its own.",
    affects="LLVM 22",
    source="LLVM's timers on the kernels of benchmarks/scaling.py",
)

# NVIDIA: ptxas, drivers and chips

OLD_PTXAS_REUSES_OPERANDS = Workaround(
    fault="The registers of a wgmma's operand A are written again before the wgmma has read them.",
    remedy="Require 13.3, and warn where an older assembler is all that there is.",
    affects="ptxas before 13.3",
    source="Triton 9433 and 11781",
)
SMALL_TENSOR_MAPS_FAULT = Workaround(
    fault="The tensor map of a tensor under 128 KiB that is not dense is misencoded, and copies fault now and then.",
    remedy="Clear bit 21 of the map's second 64-bit word for every tensor under that size. ptxas clears it "
    "by itself in the maps that a kernel makes.",
    affects="Drivers up to CUDA 13.3 at least, on Blackwell",
    source="Triton 9235, 10442 and 11011; CUTLASS does the same",
)
SM87_STANDS_ALONE = Workaround(
    fault="Jetson Orin does not run the cubins of other 8.x chips, although its number lies between theirs.",
    remedy="Launch sm_87's code only on sm_87, and nothing else there.",
    affects="sm_87",
    source="PyTorch's table of compatible chips",
)
LOADS_SINK_PAST_ASSEMBLY = Workaround(
    fault="LLVM moves a load from shared memory down to its use, past inline assembly such as bar.sync.",
    remedy="A side effect does not stop it, so each statement that synchronizes or writes also clobbers memory.",
    affects="LLVM 22's NVPTX back end",
    source="Races that the emulator found in a chain of slices",
)
COPIES_READ_MAPS_LATE = Workaround(
    fault="A queued TMA copy reads its tensor map late, so writing the map again redirects the copy.",
    remedy="Every warp commits a bulk group and waits for it first. That queues behind its loads and its stores.",
    affects="Every chip with TMA",
    source="Lost tiles on an H100 and an H200; CUTLASS's grouped kernels wait in the same way",
)
PTXAS_MISCOUNTS = Workaround(
    fault="A loop is unrolled as if neither its distance to the end nor four strides could overflow, so it miscounts.",
    remedy="Forbid unrolling, except for `for` loops with a small constant step, from a natural number or by 1.",
    affects="ptxas 13.5, and probably all",
    source="Wrong results from random programs on an H200",
)
PTXAS_MAKES_ODD_PRODUCTS_EVEN = Workaround(
    fault="A 32-bit product of two registers known to be odd is taken to be even: (a | 1) * (b | 1) & 1 is 0.",
    remedy="Take the low half of a wide product, which becomes the same instruction.",
    affects="ptxas 13.5; 13.3 is right",
    source="Wrong results from random programs on an H100",
)
PTXAS_DROPS_MMAS = Workaround(
    fault="wgmmas are dropped from a chain that reuses one pair of descriptor registers, for N of 16 and 32.",
    remedy="Give each matrix descriptor registers of its own, for tcgen05 too.",
    affects="ptxas 13.3 to 13.5",
    source="Wrong products on an H100",
)
PTXAS_SERIALIZES_WGMMAS = Workaround(
    fault="If LLVM moves a write to an accumulator between a wgmma's fence and its wait, all wgmmas are serialized.",
    remedy="Emit a product as one statement, and set constant accumulators before a loop's first test.",
    affects="ptxas 13 with LLVM 22",
    source="ptxas's notes C7510 to C7515",
)
PTXAS_OVERLAPS_PRODUCTS = Workaround(
    fault="The next wgmma starts while a product is still being added to its sum, even if that spills registers.",
    remedy="Where two products do not fit beside the sums, tie each sum to an instruction that nothing moves across.",
    affects="ptxas 13",
    source="Spills in a block-scaled fp8 loop on tiles of 128 x 256",
)
PTXAS_STALLS_WGMMAS = Workaround(
    fault="In a kernel with wgmmas, mad.wide becomes a shift and an addition, but mul.wide and an addition become "
    "IMAD.WIDE, with which a loop of wgmmas runs up to 10% slower.",
    remedy="Where the compiler makes the schedule, scale an index to 64 bits by two shifts.",
    affects="ptxas 12.8 and 13.5",
    source="Matmuls with cp.async on an H100, timed with and without it",
)
PTXAS_LEAVES_WARPS_DIVERGED = Workaround(
    fault="Where a branch with early exits ends in a divergent instruction, such as one thread's atomic, the warp is "
    "not reconverged. It then arrives twice at the next barrier, and hangs.",
    remedy="In a sanitized kernel, which has exits everywhere, end each branch and loop body with bar.warp.sync.",
    affects="ptxas 12.8 and 13.5, and probably all",
    source="A hang on an H100, and the missing BSYNC in its SASS",
)
CLUSTER_TMA_CALLS_THE_DRIVER = Workaround(
    fault="A TMA load to .shared::cluster becomes a call into the driver, and the kernel loses its setmaxnreg.",
    remedy="Load to .shared::cta. Where the layout decides a multicast, each CTA loads its own copy.",
    affects="ptxas 13, for sm_120 and sm_121",
    source="The symbols of the cubin",
)
TMEM_WIDTH_AGAINST_MAXNREG = Workaround(
    fault="The width of tcgen05.ld and tcgen05.st is held against the kernel's registers, not the partition's budget.",
    remedy="Cap the width by half of the smaller of the two.",
    affects="ptxas 13, for sm_100 and sm_103",
    source="ptxas refuses the kernel",
)
PAIRED_ALLOCATION_NEEDS_ITS_PEER = Workaround(
    fault="tcgen05.alloc for two CTAs is undefined until the other CTA has started.",
    remedy="A cluster barrier comes first.",
    affects="sm_100 and sm_103",
    source="PTX ISA 9.7.16.7.1; Triton 10735",
)
TMEM_ALIGNMENT = Workaround(
    fault="A packed tcgen05.ld or tcgen05.st at an odd column of tensor memory is a misaligned address, and so is an "
    "MMA operand that does not start at a multiple of 4.",
    remedy="Align buffers to 4 columns, move halves one by one at odd columns, and refuse such operands.",
    affects="sm_100 and sm_103",
    source="Triton 10321, 6205",
)
TMEM_OPERAND_NEEDS_WIDER_N = Workaround(
    fault="With A in tensor memory and 128 rows, NVIDIA's library allows only half of the ISA's values of N.",
    remedy="Refuse the others.",
    affects="sm_100 and sm_103",
    source="CUTLASS's mma_sm100_umma.hpp",
)
PADDED_FP4_TMA = Workaround(
    fault="TMA takes padded 4-bit values only in loads on Blackwell, in boxes of 64 bytes that start at a multiple of "
    "64, from rows of a multiple of 64 whose base and strides are multiples of 32.",
    remedy="Refuse all else, in the compiler, at the launch and in the emulator.",
    affects="Every chip with TMA",
    source="PTX ISA 9.7.9.27.1.1; cuTensorMapEncodeTiled",
)


# AMD: LLVM's back end, assemblers, HIP and chips

TRUE16_MISCOMPILES = Workaround(
    fault="Code that uses the 16-bit halves of registers is miscompiled.",
    remedy="Turn the feature off.",
    affects="LLVM 22, for gfx11",
    source="Triton turns it off too",
    setting="-real-true16",
)

DPP_FOLDS_WRONGLY = Workaround(
    fault="A DPP move is folded into v_subrev or a reversed shift, where the chip permutes the other operand. "
    "It is also folded into 64-bit and immediate forms that do not exist, and across a swap of operands.",
    remedy="Only the commutative steps of a reduction set bound_ctrl, without which LLVM folds nothing.",
    affects="LLVM 22, for every chip",
    source="LLVM 216835, 218393 and 222216; Triton 10452. The first was seen in our assembly",
)
HIP_IS_LOADED_TWICE = Workaround(
    fault="hip-python opens ROCm's libamdhip64.so although a torch wheel has its own. torch's streams then fail.",
    remedy="Give it the copy that is mapped already, or else the one in torch's folder.",
    affects="hip-python 10, beside a torch wheel that bundles ROCm",
    source="ROCm/mori 402; seen with two stand-in libraries",
)
GFX12_HAS_SHORT_IDS = Workaround(
    fault="A wave gets only 16 bits each of its workgroup's y and z, and HIP launches larger grids all the same.",
    remedy="Refuse grids past 65535 along y and z.",
    affects="gfx12",
    source="Seen in the assembly, where both ids come from ttmp7",
)
WRITE_BACK_IS_NOT_AWAITED = Workaround(
    fault="The wait between buffer_wbl2 and a releasing atomic is dropped if no other access is in flight.",
    remedy="Insert the wait into the final code, which repairs AMD's libraries too.",
    affects="LLVM 22.1.0, for gfx90a, gfx942 and gfx950",
    source="LLVM 178316; seen in our assembly",
)
COPIES_COUNT_ON_LGKMCNT = Workaround(
    fault="LLVM counts global_load_lds on lgkmcnt and the chip does not, so the waits for earlier reads are too lax.",
    remedy="Insert a wait for the LDS unit into the final code, before each copy that may follow one of its reads.",
    affects="LLVM 22.1.0, for CDNA",
    source="LLVM 179305; seen in our assembly",
)
PRELOADING_FAILS = Workaround(
    fault="Kernels whose arguments are preloaded into scalar registers go wrong.",
    remedy="Let the kernel load them.",
    affects="gfx1250",
    source="Triton 10621",
)
COPY_OFFSETS_ARE_FOLDED = Workaround(
    fault="Constants of a direct copy's global address are folded into its offset, which moves the LDS address too.",
    remedy="Turn that pass off for kernels that copy from pointers.",
    affects="LLVM 22.1.0, for CDNA and gfx1250",
    source="LLVM 176816; seen in our assembly for gfx90a",
    setting="-load-store-opt",
)
BITOP3_TABLES_ARE_WRONG = Workaround(
    fault="v_bitop3 gets the wrong truth table for some expressions that use an intermediate value twice.",
    remedy="Turn the instruction off.",
    affects="LLVM 22, for gfx950 and gfx1250",
    source="LLVM 198556 and 212335; seen for 2 of 2,500 random expressions",
    setting="-bitop3-insts",
)
NARROW_DIVISIONS_ARE_INEXACT = Workaround(
    fault="Integers known to fit 24 bits are divided by a float reciprocal, which is off by one for some from 2^22 on. "
    "The quotient is then cut to the operands' width, so that -128 / -1 is -128 in 32 bits.",
    remedy="After optimization, hide the range of the dividend wherever the divisor is no constant.",
    affects="LLVM 22, for every chip",
    source="LLVM 201186, 202753, 209711 and 210348; the sequence was seen in our assembly",
)
MFMA_HAZARDS_ARE_MISSED = Workaround(
    fault="No wait state is added 19 instructions after an MFMA that needs 20, nor between different MFMAs that "
    "share an accumulator.",
    remedy="Insert s_nop into the final code.",
    affects="LLVM 22; the first for gfx950, the second for CDNA",
    source="LLVM 222040 and 218363",
)
DUAL_ISSUE_OVERTAKES_WMMA = Workaround(
    fault="A v_dual instruction may overwrite the registers of a WMMA that is still running.",
    remedy="Insert v_nop into the final code.",
    affects="LLVM 22.1.0, for gfx1250",
    source="LLVM 183573; seen in our assembly",
)
GFX1250_NEEDS_AN_ENTRY_SEQUENCE = Workaround(
    fault="A wave's first access to vector memory must stand outside a clause, and its first vector instruction must "
    "be harmless.",
    remedy="Insert the sequence that later versions of LLVM start a kernel with.",
    affects="gfx1250, with LLVM 22",
    source="LLVM 208467, 210874 and 215450",
)
OLD_CLANG_LACKS_A_DIRECTIVE = Workaround(
    fault="The assembler refuses .amdhsa_inst_pref_size.",
    remedy="Leave it out. It only says how much code to prefetch.",
    affects="clang 19 and 20, for inline assembly on gfx11 and gfx12",
    source="Seen with clang 19 and 20",
)
NEW_CLANG_EXPECTS_TRUE16 = Workaround(
    fault="The assembler takes 16-bit instructions only with halves of registers as operands.",
    remedy="Turn the feature off there too.",
    affects="clang 23, for inline assembly on gfx11 and gfx12",
    source="Triton 9447; seen with clang 23",
    setting="-real-true16",
)
LOADS_SINK_PAST_FENCES = Workaround(
    fault="Machine sinking stops only at stores. So it moves a load whose only use is in a branch below a release "
    "fence and the barrier after it, where other waves already write the same memory.",
    remedy="Put empty inline assembly that clobbers memory before each release fence and barrier.",
    affects="LLVM 22, for every chip",
    source="Seen in the assembly for gfx942, gfx950, gfx1100 and gfx1250, after the auditor flagged a random program",
)
FENCES_LOSE_WAITS_IN_LOOPS = Workaround(
    fault="The wait that a release implies is dropped if the accesses that need it come only by a loop's back edge.",
    remedy="In code with a loop, follow each release with explicit waits.",
    affects="LLVM 22.1.0, for every chip",
    source="Found by the auditor, for gfx90a and gfx1250",
)
FINAL_TRAPS_ABORT_LLVM = Workaround(
    fault="After a trap that ends a block without successors, LLVM skips the later blocks and ends the process.",
    remedy="Put s_endpgm after the trap.",
    affects="LLVM 22.1, for gfx11, where it simulates traps",
    source="LLVM 174774 and 208912; seen with an assertion on a scalar",
)
