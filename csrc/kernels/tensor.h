// A view of a PyTorch CPU tensor, which module.cpp makes.
#pragma once

#include <optional>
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
    throw std::invalid_argument("expected " + expected + ", not " + std::string(dtype));
  }
};

using MaybeTensor = std::optional<Tensor>;

// Calls `body.template operator()<T>()` with the tensor's element type: with_float_type(x, [&]<class T> { ... }).
template <class Body>
void with_float_type(const Tensor& tensor, Body&& body) {
  if (tensor.holds<float>()) return body.template operator()<float>();
  if (tensor.holds<BFloat16>()) return body.template operator()<BFloat16>();
  if (tensor.holds<Half>()) return body.template operator()<Half>();
  tensor.refuse_type("float32, bfloat16 or float16");
}

}  // namespace ernie
