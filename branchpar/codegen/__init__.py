"""Code generation for kernels: scalar expressions, their C++ source, and the compilers."""
