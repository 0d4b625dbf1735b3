// Byte-pair encoding of UTF-16BE text, with seeded dropout. docs/tokenizers.md states the rules.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <future>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "pieces.h"

namespace py = pybind11;

namespace {

constexpr int32_t kNoMerge = std::numeric_limits<int32_t>::max();
constexpr int kMostSymbols = 2 + 4 * kLongestRun;  // The bytes of a space and of a run of surrogate pairs.
constexpr size_t kBytesPerThread = 1 << 16;        // Less work than this does not pay for starting a thread.

// SplitMix64, which gives the same draws with every compiler and library.
class Dropout {
 public:
  // The seed is mixed first: seeds that differ by the increment would otherwise share one shifted stream.
  Dropout(double chance, uint64_t seed) : threshold_(uint64_t(chance * 0x1p64)), state_(mix(seed)) {}

  bool drops() { return threshold_ != 0 && mix(state_ += 0x9E3779B97F4A7C15) < threshold_; }

 private:
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t threshold_, state_;
};

// The id that two ids merge into. Merges are numbered in order, so a lower id also means an earlier merge.
class MergeTable {
 public:
  explicit MergeTable(size_t merges) : slots_(std::bit_ceil(4 * merges + 1)) {}

  void add(int32_t left, int32_t right, int32_t id) { slots_[find(left, right)] = {left, right, id}; }
  int32_t operator()(int32_t left, int32_t right) const { return slots_[find(left, right)].id; }

 private:
  struct Slot {
    int32_t left = 0, right = 0, id = kNoMerge;
  };

  size_t find(int32_t left, int32_t right) const {
    for (size_t probe = (uint64_t(left) << 24 ^ right) * 0x9E3779B97F4A7C15 >> 32;; ++probe) {
      const size_t i = probe & (slots_.size() - 1);
      if (slots_[i].id == kNoMerge || (slots_[i].left == left && slots_[i].right == right)) return i;
    }
  }

  std::vector<Slot> slots_;
};

// The position of the earliest merge that is not dropped, the leftmost among equals, or -1.
int choose(const int32_t* merges, int count, Dropout& dropout) {
  // Keys order the candidates by merge and then by position. Each drop moves on to the next key.
  for (int64_t dropped = -1;;) {
    int64_t best = int64_t(kNoMerge) << 16;
    for (int i = 0; i < count; ++i) {
      const int64_t key = int64_t(merges[i]) << 16 | i;
      best = key > dropped ? std::min(best, key) : best;
    }
    if (best >> 16 == kNoMerge) return -1;
    if (!dropout.drops()) return best & 0xFFFF;
    dropped = best;
  }
}

class Encoder {
 public:
  // Merge i makes id kFirstMerge + i, from the two bytes of a code unit or from two earlier merges.
  explicit Encoder(const std::vector<std::pair<int32_t, int32_t>>& merges)
      : units_(1 << 16, kNoMerge), table_(merges.size()) {
    std::vector<int> bytes(kFirstMerge, 1);  // Of each token so far.
    for (auto [left, right] : merges) {
      const int32_t id = bytes.size();
      const auto [low, high] = std::minmax(left, right);
      if (low >= 0 && high < kBytes) {
        units_[left << 8 | right] = id;
      } else if (low >= kFirstMerge && high < id && bytes[left] + bytes[right] <= kMostSymbols) {
        table_.add(left, right, id);
      } else {
        throw std::invalid_argument("token " + std::to_string(id) + " is not a possible merge");
      }
      bytes.push_back(bytes[left] + bytes[right]);
    }
  }

  // All texts' ids, joined, and the number of ids of each.
  py::tuple encode(const std::vector<py::bytes>& texts, const std::vector<uint64_t>& seeds, double chance) const {
    if (seeds.size() != texts.size()) throw std::invalid_argument("there must be one seed for each text");
    if (!(chance >= 0 && chance < 1)) throw std::invalid_argument("dropout must be at least 0 and below 1");
    const auto encoded = encode_all({texts.begin(), texts.end()}, seeds, chance);
    py::array_t<int64_t> lengths(encoded.size());
    size_t total = 0;
    for (size_t i = 0; i < encoded.size(); ++i) total += lengths.mutable_at(i) = encoded[i].size();
    py::array_t<int32_t> ids(total);
    int32_t* out = ids.mutable_data();
    for (const auto& part : encoded) out = std::copy(part.begin(), part.end(), out);
    return py::make_tuple(ids, lengths);
  }

 private:
  std::vector<std::vector<int32_t>> encode_all(const std::vector<std::string_view>& texts,
                                               const std::vector<uint64_t>& seeds, double chance) const {
    py::gil_scoped_release release;
    std::vector<std::vector<int32_t>> encoded(texts.size());
    std::atomic<size_t> next = 0;
    auto work = [&] {
      for (size_t i = next++; i < texts.size(); i = next++) encoded[i] = encode_text({texts[i]}, {chance, seeds[i]});
    };
    size_t bytes = 0;
    for (auto text : texts) bytes += text.size();
    // Not OpenMP: torchrun limits that to one thread, and its pool does not survive a fork.
    const size_t cores = std::thread::hardware_concurrency();
    const size_t threads = std::min({cores, texts.size(), bytes / kBytesPerThread});
    std::vector<std::future<void>> others;
    while (others.size() + 1 < threads) others.push_back(std::async(std::launch::async, work));
    work();
    for (auto& other : others) other.get();
    return encoded;
  }

  std::vector<int32_t> encode_text(Text text, Dropout dropout) const {
    std::vector<int32_t> ids;
    ids.reserve(text.size() / 2);
    int32_t symbols[kMostSymbols];
    for (size_t i = 0; i < text.size();) {
      int count = 0;
      for (const size_t end = text.piece_end(i); i < end; ++i) {
        if (const int unit = text[i]; units_[unit] != kNoMerge) {
          symbols[count++] = units_[unit];
        } else {
          symbols[count++] = unit >> 8;
          symbols[count++] = unit & 0xFF;
        }
      }
      ids.insert(ids.end(), symbols, symbols + merge(symbols, count, dropout));
    }
    return ids;
  }

  // Merges `count` symbols in place, and returns how many are left.
  int merge(int32_t* symbols, int count, Dropout& dropout) const {
    int32_t merges[kMostSymbols];
    for (int i = 0; i + 1 < count; ++i) merges[i] = table_(symbols[i], symbols[i + 1]);
    for (int at; (at = choose(merges, count - 1, dropout)) >= 0;) {
      symbols[at] = merges[at];
      --count;
      for (int i = at + 1; i < count; ++i) {
        merges[i - 1] = merges[i];
        symbols[i] = symbols[i + 1];
      }
      if (at > 0) merges[at - 1] = table_(symbols[at - 1], symbols[at]);
      if (at + 1 < count) merges[at] = table_(symbols[at], symbols[at + 1]);
    }
    return count;
  }

  std::vector<int32_t> units_;  // The id of each code unit that has one.
  MergeTable table_;
};

// The pieces of a text, as UTF-16BE bytes.
py::list split_text(const py::bytes& bytes) {
  const Text text{bytes};
  py::list pieces;
  for (size_t begin = 0, end; begin < text.size(); begin = end) {
    end = text.piece_end(begin);
    pieces.append(py::bytes(text.bytes.data() + 2 * begin, 2 * (end - begin)));
  }
  return pieces;
}

}  // namespace

void bind_bpe(py::module_& module) {
  py::class_<Encoder>(module, "BpeEncoder")
      .def(py::init<const std::vector<std::pair<int32_t, int32_t>>&>())
      .def("encode", &Encoder::encode);
  module.def("split_text", &split_text);
}
