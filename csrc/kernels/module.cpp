// The CPU kernels' Python module. It is built once per instruction set, under the name MODULE_NAME.
#include <pybind11/pybind11.h>

namespace ernie {
void bind_attention(pybind11::module_ module);
void bind_fused(pybind11::module_ module);
void bind_moe(pybind11::module_ module);
}  // namespace ernie

static bool cpu_has_avx512_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

PYBIND11_MODULE(MODULE_NAME, module) {
  module.def("cpu_has_avx512_bf16", &cpu_has_avx512_bf16);
  ernie::bind_attention(module.def_submodule("attention"));
  ernie::bind_fused(module.def_submodule("fused"));
  ernie::bind_moe(module.def_submodule("moe"));
}
