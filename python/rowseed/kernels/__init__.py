"""The Triton kernels. Nothing here is public: use `backend="triton"`.

Three habits here are for Triton's interpreter. Loops are `while` loops, since Triton 3.6 cannot take a `range` of a
run-time value with NumPy 2.4. A global constant goes on the right of its operator. A load's or store's mask never
broadcasts a scalar comparison.
"""
