"""Turns torch's operators into machine code.

LLVM is the library that makes the machine code, from text in a simple language of its own. A
*kernel* is one function in that language, such as a loop over some arrays. A CPU can work on a
*vector* of several numbers with one instruction, and each place in a vector is called a *lane*.

Each row below uses only those under it.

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
