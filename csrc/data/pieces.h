// What encoding and training share: the first ids, and how text is split into pieces.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

constexpr int32_t kBytes = 256;
constexpr int32_t kFirstMerge = kBytes + 2;  // After the start and end tokens.
constexpr int kLongestRun = 64;              // In characters. It keeps the cost of any text linear.

enum class Kind : uint8_t { letter, symbol, digit, blank, han };

// Fixed ranges, because Unicode's categories change between its versions and ids must not. Later rows win.
inline const auto kKinds = [] {
  constexpr struct {
    int first, last;
    Kind kind;
  } ranges[] = {
      {0x0000, 0x00BF, Kind::symbol}, {0x2000, 0x2BFF, Kind::symbol}, {0x3000, 0x303F, Kind::symbol},
      {0xD800, 0xF8FF, Kind::symbol}, {0xFE00, 0xFE6F, Kind::symbol}, {0xFEFF, 0xFF65, Kind::symbol},
      {0xFFE0, 0xFFFF, Kind::symbol}, {'A', 'Z', Kind::letter},       {'a', 'z', Kind::letter},
      {0xFF21, 0xFF3A, Kind::letter}, {0xFF41, 0xFF5A, Kind::letter}, {'0', '9', Kind::digit},
      {0xFF10, 0xFF19, Kind::digit},  {'\t', '\r', Kind::blank},      {' ', ' ', Kind::blank},
      {0x3400, 0x9FFF, Kind::han},    {0xF900, 0xFAFF, Kind::han},
  };
  std::array<Kind, 1 << 16> kinds;
  kinds.fill(Kind::letter);
  for (auto [first, last, kind] : ranges) std::fill_n(&kinds[first], last - first + 1, kind);
  return kinds;
}();

// UTF-16BE bytes, read as code units.
struct Text {
  std::string_view bytes;

  size_t size() const { return bytes.size() / 2; }
  int operator[](size_t i) const { return uint8_t(bytes[2 * i]) << 8 | uint8_t(bytes[2 * i + 1]); }
  Kind kind(size_t i) const { return kKinds[(*this)[i]]; }
  bool space_leads(size_t i) const { return (*this)[i] == ' ' && i + 1 < size() && kind(i + 1) != Kind::blank; }
  bool surrogate_pair_starts(size_t i) const {
    return ((*this)[i] & 0xFC00) == 0xD800 && i + 1 < size() && ((*this)[i + 1] & 0xFC00) == 0xDC00;
  }

  // A piece is an optional space, then one digit or a run of characters of one kind. No token spans two pieces.
  size_t piece_end(size_t begin) const {
    size_t end = begin + space_leads(begin);
    const Kind run = kind(end);
    for (int left = run == Kind::digit ? 1 : kLongestRun; left > 0; --left) {
      if (end == size() || kind(end) != run || space_leads(end)) break;
      end += 1 + surrogate_pair_starts(end);
    }
    return end;
  }
};
