// The CPU kernels' Python module. It is built once per instruction set, under the name MODULE_NAME.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <map>

#include "kernels.h"

// Reads a tensor through its Python attributes, so that no torch header is needed.
template <>
struct pybind11::detail::type_caster<ernie::Tensor> {
  PYBIND11_TYPE_CASTER(ernie::Tensor, const_name("Tensor"));

  // On a few rows this is much of a kernel's work. So no string is made twice.
  bool load(handle source, bool) {
    static const handle is_cpu = intern("is_cpu"), data_ptr = intern("data_ptr"), dtype = intern("dtype"),
                        shape = intern("shape"), stride = intern("stride");
    if (getattr(source, is_cpu, none()).ptr() != Py_True) return false;
    value = {call(source, data_ptr).cast<uintptr_t>(), name_of(source.attr(dtype)), integers(source.attr(shape)),
             integers(call(source, stride))};
    return true;
  }

 private:
  static handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  static object call(handle source, handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(source.ptr(), method.ptr());
    if (!result) throw error_already_set();
    return reinterpret_steal<object>(result);
  }

  // PyTorch has one lasting object for each dtype. The interpreter lock guards the map.
  static std::string_view name_of(const object& dtype) {
    static std::map<PyObject*, std::string> names;
    std::string& name = names[dtype.ptr()];
    if (name.empty()) name = str(dtype);
    return name;
  }

  static std::vector<int64_t> integers(const tuple& items) {
    std::vector<int64_t> result;
    result.reserve(items.size());
    for (handle item : items) result.push_back(item.cast<int64_t>());
    return result;
  }
};

namespace ernie {
namespace {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// A kernel with its arguments. It holds only the tensors' addresses, so they must outlive it.
struct Call {
  std::function<void()> run;
};

// Exports a kernel, which runs without the interpreter lock.
template <class... Arguments, class... Extras>
void add(py::module_& family, const char* name, void (*kernel)(Arguments...), Extras... extras) {
  family.def(name, kernel, Unlocked(), extras...);
}

// Also exports `bind_NAME`, which returns the call instead of making it. See replay.py.
template <class... Arguments>
void add_replayable(py::module_& family, const std::string& name, void (*kernel)(Arguments...)) {
  add(family, name.c_str(), kernel);
  family.def(("bind_" + name).c_str(),
             [kernel](Arguments... arguments) { return Call{[=] { kernel(arguments...); }}; });
}

void add_attention(py::module_ family) {
  add(family, "attention_forward", attention::forward);
  add(family, "attention_backward", attention::backward);
  add_replayable(family, "decode_attention", attention::decode);
}

void add_fused(py::module_ family) {
  add_replayable(family, "linear", linear);
  add_replayable(family, "rms_norm_forward", rms_norm_forward);
  add(family, "rms_norm_backward", rms_norm_backward);
  add_replayable(family, "rotate_pairs", rotate_pairs);
  add_replayable(family, "swiglu_forward", swiglu_forward);
  add(family, "swiglu_backward", swiglu_backward);
  const py::arg any;
  const py::arg_v kept = py::arg("kept") = py::none();
  add(family, "statistics_forward", statistics_forward, any, any, any, any, any, kept);
  add(family, "statistics_backward", statistics_backward, any, any, any, any, any, any, any, kept);
}

void add_moe(py::module_ family) {
  add_replayable(family, "route", route);
  add(family, "route_backward", route_backward);
  add(family, "count", count);
  add_replayable(family, "sort", sort);
  add_replayable(family, "combine", combine);
  add_replayable(family, "convert_rows", convert_rows);
  add(family, "quantize_weights", quantize_weights);
  add_replayable(family, "project_up", project_up);
  add_replayable(family, "project", project);
  add(family, "project_back", project_back);
  add(family, "weight_gradients", weight_gradients);
}

bool cpu_has_avx512_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace
}  // namespace ernie

PYBIND11_MODULE(MODULE_NAME, module) {
  using namespace ernie;
  py::class_<Call>(module, "Call", py::module_local())
      .def("__call__", [](const Call& call) { call.run(); }, Unlocked());
  module.def("cpu_has_avx512_bf16", cpu_has_avx512_bf16);
  add_attention(module.def_submodule("attention"));
  add_fused(module.def_submodule("fused"));
  add_moe(module.def_submodule("moe"));
}
