"""The Triton kernels. Nothing here is public: use `backend="triton"`."""
