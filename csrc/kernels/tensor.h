// A view of a PyTorch CPU tensor, read through its Python attributes so that no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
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
  std::string dtype;
  std::vector<int64_t> sizes, strides;  // Strides count elements.

  template <class T>
  bool holds() const {
    return dtype == kTypeName<T>;
  }

  // Throws on another dtype, so call it outside `parallel_for`.
  template <class T>
  T* data() const {
    if (!holds<T>()) throw pybind11::type_error("expected " + std::string(kTypeName<T>) + ", not " + dtype);
    return reinterpret_cast<T*>(address);
  }
};

// Calls `body.template operator()<T>()` with the tensor's element type: with_float_type(x, [&]<class T> { ... }).
template <class Body>
void with_float_type(const Tensor& tensor, Body&& body) {
  if (tensor.holds<float>()) return body.template operator()<float>();
  if (tensor.holds<BFloat16>()) return body.template operator()<BFloat16>();
  if (tensor.holds<Half>()) return body.template operator()<Half>();
  throw pybind11::type_error("expected float32, bfloat16 or float16, not " + tensor.dtype);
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

  bool load(handle source, bool) {
    if (!getattr(source, "is_cpu", bool_(false)).cast<bool>()) return false;
    value = {source.attr("data_ptr")().cast<uintptr_t>(), str(source.attr("dtype")),
             source.attr("shape").cast<std::vector<int64_t>>(), source.attr("stride")().cast<std::vector<int64_t>>()};
    return true;
  }
};
