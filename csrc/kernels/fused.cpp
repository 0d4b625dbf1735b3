#include <pybind11/pybind11.h>

void bind_fused(pybind11::module_&) {}
