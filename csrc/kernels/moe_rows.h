// Rows of any float type or of blockwise FP8, as the experts' kernels read and write them. See moe/operands.py.
#pragma once

#include <limits>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>

#include "kernels.h"

namespace ernie {

struct Fp8 {
  uint8_t bits;
};
template <> inline constexpr const char* kTypeName<Fp8> = "torch.float8_e4m3fn";

constexpr int64_t kBlock = 128;
typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));

struct Layout {
  int32_t *slots, *rows, *offsets;
  int64_t top_k, experts;

  explicit Layout(const LayoutTensors& tensors)
      : slots(std::get<0>(tensors).data<int32_t>()),
        rows(std::get<1>(tensors).data<int32_t>()),
        offsets(std::get<2>(tensors).data<int32_t>()),
        top_k(std::get<1>(tensors).sizes[1]),
        experts(std::get<2>(tensors).sizes[0] - 1) {}

  int64_t token(int64_t row) const { return slots[row] / top_k; }
};

namespace fp8 {

// Compared as integers, so that a NaN is the largest of all.
inline Vec larger_magnitude(Vec largest, Vec value) {
  const IntVec bits = IntVec(abs(value));
  return Vec(bits > IntVec(largest) ? bits : IntVec(largest));
}

// The least power of two that brings each lane of `largest` to 448 = 1.75 * 2^8 or under.
inline Vec scale_for(Vec largest) {
  const WordVec bits = WordVec(largest), exponent = (bits + 0x1fffffu) >> 23;
  const Vec scale = Vec(((exponent > 35u ? exponent : WordVec{} + 35u) - 8u) << 23);
  return bits < 0x7f800000u ? scale : splat(std::numeric_limits<float>::quiet_NaN());
}

// The scale of the block source[row * stride + column].
template <class T>
inline float block_scale(const T* source, int64_t rows, int64_t columns, int64_t stride) {
  Vec largest{};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      largest = larger_magnitude(largest, load(source + row * stride + i, columns - i));
    }
  }
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, WordVec(largest)[lane]);
  return scale_for(Vec(WordVec{} + bits))[0];
}

// The nearest E4M3 number to a value of at most 448, ties to even.
inline Vec round(Vec value) {
  // Adding 1.5 * 2^20 times the value's power of two leaves three bits after its leading one.
  const Vec power = max(Vec(WordVec(value) & 0x7f800000u), splat(0x1p-6f)), rounder = power * 0x1.8p20f;
  return value + rounder - rounder;
}

// Adding the least normal number, 2^-6, puts a subnormal's bits where a normal number has its fraction.
inline ByteVec encode(Vec value) {
  const Vec magnitude = round(abs(value));
  const WordVec code = magnitude < 0x1p-6f ? (WordVec(magnitude + 0x1p-6f) >> 20) - (121u << 3)
                                           : (WordVec(magnitude) >> 20) - (120u << 3);
  return __builtin_convertvector((value == value ? code : WordVec{} + 0x7fu) | (WordVec(value) >> 24 & 0x80u), ByteVec);
}

inline Vec decode(ByteVec bytes) {
#if defined(__AVX512F__)
  const WordVec bits = WordVec(_mm512_cvtepu8_epi32(__m128i(bytes)));
#elif defined(__AVX2__)
  const WordVec bits = WordVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(bytes))));
#else
  const WordVec bits = __builtin_convertvector(bytes, WordVec);
#endif
  const WordVec code = bits & 0x7fu;
  const Vec normal = Vec((code + (120u << 3)) << 20), magnitude = code < 8u ? normal * 2.0f - 0x1p-6f : normal;
  return Vec((code == 0x7fu ? WordVec{} + 0x7fc00000u : WordVec(magnitude)) | (bits & 0x80u) << 24);
}

template <class T>
inline void quantize(const T* source, float scale, Fp8* target, int64_t count) {
  const float inverse = 1.0f / scale;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(target + i, encode(load(source + i) * inverse));
  if (i == count) return;
  const ByteVec rest = encode(load(source + i, count - i) * inverse);
  std::memcpy(target + i, &rest, count - i);
}

template <class T>
inline void dequantize(const Fp8* source, float scale, T* target, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(target + i, decode(read<ByteVec>(source + i)) * scale);
  if (i == count) return;
  ByteVec rest{};
  std::memcpy(&rest, source + i, count - i);
  store(target + i, decode(rest) * scale, count - i);
}

// The blocks of an axis made of parts of `width` elements.
struct Blocks {
  int64_t width;

  int64_t index(int64_t at) const { return at / width * ceil_div(width, kBlock) + at % width / kBlock; }
  int64_t rest(int64_t at) const { return std::min(kBlock - at % width % kBlock, width - at % width); }
};

}  // namespace fp8

// A contiguous operand as one run of elements. Its type is looked up per call, which keeps templates few.
class Rows {
 public:
  const int64_t width;

  explicit Rows(const Tensor& values) : Rows(Operand{values, std::nullopt}) {}
  explicit Rows(const Operand& operand) : width(operand.first.sizes.back()) {
    if (operand.second) {
      codes_ = operand.first.data<Fp8>(), scales_ = operand.second->data<float>();
    } else {
      with_float_type(operand.first, [&]<class T> { plain_ = operand.first.data<T>(); });
    }
  }

  bool is_fp8() const { return scales_ != nullptr; }

  // The address and size in bytes of `count` values.
  std::pair<const void*, int64_t> bytes(int64_t at, int64_t count) const {
    auto span = [=](auto* values) { return std::pair<const void*, int64_t>(values + at, count * sizeof *values); };
    return is_fp8() ? span(codes_) : std::visit(span, plain_);
  }

  template <class T>
  void read(int64_t at, int64_t count, T* target) const {
    if (!is_fp8()) return std::visit([&](auto* values) { copy(values + at, target, count); }, plain_);
    const fp8::Blocks blocks{width};
    for (int64_t done = 0, step; done < count; done += step) {
      step = std::min(blocks.rest(at + done), count - done);
      fp8::dequantize(codes_ + at + done, scales_[blocks.index(at + done)], target + done, step);
    }
  }

  // FP8 is written in whole blocks.
  void write(int64_t at, int64_t count, const float* source) const {
    if (!is_fp8()) return std::visit([&](auto* values) { copy(source, values + at, count); }, plain_);
    const fp8::Blocks blocks{width};
    for (int64_t done = 0, step; done < count; done += step) {
      step = blocks.rest(at + done);
      const float scale = scales_[blocks.index(at + done)] = fp8::block_scale(source + done, 1, step, 0);
      fp8::quantize(source + done, scale, codes_ + at + done, step);
    }
  }

 private:
  template <class From, class To>
  static void copy(const From* source, To* target, int64_t count) {
    if constexpr (std::is_same_v<From, To>) {
      std::memcpy(target, source, count * sizeof(To));
    } else {
      convert(source, target, count);
    }
  }

  std::variant<float*, BFloat16*, Half*> plain_;
  Fp8* codes_ = nullptr;
  float* scales_ = nullptr;
};

}  // namespace ernie
