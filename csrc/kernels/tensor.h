// A view of a PyTorch CPU tensor, read through its Python attributes so that no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "simd.h"

namespace ernie {

template <class T>
constexpr const char* kTypeName = nullptr;
template <> inline constexpr const char* kTypeName<float> = "torch.float32";
template <> inline constexpr const char* kTypeName<BFloat16> = "torch.bfloat16";
template <> inline constexpr const char* kTypeName<Half> = "torch.float16";
template <> inline constexpr const char* kTypeName<int32_t> = "torch.int32";
template <> inline constexpr const char* kTypeName<int64_t> = "torch.int64";
template <> inline constexpr const char* kTypeName<uint8_t> = "torch.uint8";
template <> inline constexpr const char* kTypeName<bool> = "torch.bool";

struct Tensor {
  uintptr_t address;
  std::string_view dtype;
  std::vector<int64_t> sizes, strides;  // Strides count elements.

  template <class T>
  bool holds() const {
    return dtype == kTypeName<T>;
  }

  // Throws on another dtype, so call it outside `parallel_for`.
  template <class T>
  T* data() const {
    if (!holds<T>()) refuse_type(kTypeName<T>);
    return reinterpret_cast<T*>(address);
  }

  [[noreturn]] void refuse_type(const std::string& expected) const {
    throw pybind11::type_error("expected " + expected + ", not " + std::string(dtype));
  }
};

// Calls `body.template operator()<T>()` with the tensor's element type: with_float_type(x, [&]<class T> { ... }).
template <class Body>
void with_float_type(const Tensor& tensor, Body&& body) {
  if (tensor.holds<float>()) return body.template operator()<float>();
  if (tensor.holds<BFloat16>()) return body.template operator()<BFloat16>();
  if (tensor.holds<Half>()) return body.template operator()<Half>();
  tensor.refuse_type("float32, bfloat16 or float16");
}

// Exports a kernel, which runs without the interpreter lock.
template <class Function>
void bind_kernel(pybind11::module_& module, const char* name, Function function) {
  module.def(name, function, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace ernie

template <>
struct pybind11::detail::type_caster<ernie::Tensor> {
  PYBIND11_TYPE_CASTER(ernie::Tensor, const_name("Tensor"));

  // Generation calls kernels on single rows, where this is much of the work. So no string is made twice.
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
