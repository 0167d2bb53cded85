"""The C++ kernels (`src/`, built as the module `_kernels_int8`) and the Python that calls them."""
