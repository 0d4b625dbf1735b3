// The Python module for work on text and sequences that is too slow in Python.
#include <pybind11/pybind11.h>

void bind_bpe(pybind11::module_& module);
void bind_bpe_training(pybind11::module_& module);

PYBIND11_MODULE(MODULE_NAME, module) {
  bind_bpe(module);
  bind_bpe_training(module);
}
