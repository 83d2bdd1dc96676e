"""The compiled extensions: one module for each instruction set, and one for CUDA."""
