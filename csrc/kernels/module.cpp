// The CPU kernels' Python module. It is built once per instruction set, under the name MODULE_NAME.
#include <pybind11/pybind11.h>

void bind_attention(pybind11::module_& module);
void bind_moe(pybind11::module_& module);
void bind_fused(pybind11::module_& module);
void bind_fused_loss(pybind11::module_& module);

static bool cpu_has_avx512_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

PYBIND11_MODULE(MODULE_NAME, module) {
  module.def("cpu_has_avx512_bf16", &cpu_has_avx512_bf16);
  bind_attention(module);
  bind_moe(module);
  bind_fused(module);
  bind_fused_loss(module);
}
