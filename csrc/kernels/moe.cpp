#include <pybind11/pybind11.h>

void bind_moe(pybind11::module_&) {}
