"""Turns torch's operators into machine code. Each row below uses only those under it.

=========================  ====================================================================
`operators`, `large`       Say each of torch's operators in steps
`products`                 Chooses how to multiply matrices
`builder`                  Collects the steps, folds constants and shares repeated work
`program`, `passes`        Drop dead steps, fuse maps, reuse memory, and run the result
`ir`                       What a step is
`launches`                 Chooses a kernel for each step, and runs many with one call
`kernels`, `elementary`    Loops, products and functions such as `exp`, as LLVM instructions
`machine`, `writer`        Compile those instructions for this CPU, and write them as text
=========================  ====================================================================
"""
