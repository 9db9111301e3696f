"""Our kernels for Ascend's vector cores, in Triton. `backends/npu/_triton` launches them.

They keep to what the compiler, triton-ascend, does well:

- A grid has at most one program for each core, and each program loops over its share of the tiles.
- A tile is contiguous, and its mask cuts off only its end. Any other mask reads the whole tile.
- Integers are signed, with 32 bits, and are compared as floats: other comparisons are scalar code.
- A tile and its temporaries fit twice into the 192 KiB of a core's buffer.

No file here may postpone its annotations, since Triton looks for `tl.constexpr` in them.
"""
