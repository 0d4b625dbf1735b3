// Plain BPE training over UTF-16 code units. A merge costs time only at the places where it applies.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <numeric>
#include <queue>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "pieces.h"

namespace py = pybind11;

namespace {

constexpr int32_t kNone = -1;

// One token of a distinct piece. All pieces lie in one row, with a gap, whose token is kNone, around each.
struct Symbol {
  int64_t weight;  // How often the piece occurs.
  int32_t token;
  int32_t pair = kNone;           // The one that begins here, if it is still a candidate.
  uint8_t behind = 1, ahead = 1;  // The distances to its neighbours, which a piece's length bounds.
};
static_assert(1 + 2 * kLongestRun <= UINT8_MAX);

// Two neighbouring tokens. All its places are known once the later of them is made, so its count only falls.
struct Pair {
  int64_t count;
  size_t begin, end;  // In `places_`, which keeps those that it has lost.
};

struct Candidate {
  int64_t count;  // No less than the pair's.
  uint64_t tokens;
  int32_t pair;

  // The most frequent goes first, and among equals the one of the earliest tokens.
  bool operator<(const Candidate& other) const {
    return count != other.count ? count < other.count : tokens > other.tokens;
  }
};

class Trainer {
 public:
  std::vector<std::pair<int32_t, int32_t>> merges;  // It begins with one for each code unit in the texts.
  std::vector<int64_t> uses;  // How often each id is made in encoding the texts, also on the way to a longer one.

  Trainer(const std::vector<py::bytes>& texts, int64_t fewest_uses) : uses(kFirstMerge), fewest_uses_(fewest_uses) {
    const std::vector<std::string_view> views(texts.begin(), texts.end());
    py::gil_scoped_release release;
    lay_out(views);
    name_units();
    std::vector<int32_t> everywhere(symbols_.size() - 1);
    std::iota(everywhere.begin(), everywhere.end(), 0);
    enlist(everywhere);
  }

  // Until there are `size` merges, or no pair is frequent enough.
  void grow(size_t size) {
    py::gil_scoped_release release;
    while (merges.size() < size && !queue_.empty()) {
      const auto [count, tokens, pair] = queue_.top();
      queue_.pop();
      if (const int64_t now = pairs_[pair].count; now == count) {
        merges.emplace_back(tokens >> 32, tokens & UINT32_MAX);
        enlist(merge(pair));
      } else if (now >= fewest_uses_) {
        queue_.push({now, tokens, pair});
      }
    }
  }

 private:
  // With code units as tokens.
  void lay_out(const std::vector<std::string_view>& texts) {
    std::unordered_map<std::string_view, int64_t> pieces;
    for (const auto bytes : texts) {
      const Text text{bytes};
      for (size_t begin = 0, end; begin < text.size(); begin = end) {
        end = text.piece_end(begin);
        ++pieces[bytes.substr(2 * begin, 2 * (end - begin))];
      }
    }
    size_t size = 1;
    for (const auto& piece : pieces) size += piece.first.size() / 2 + 1;
    if (size > INT32_MAX) throw std::length_error("the distinct pieces of the sample have over 2^31 characters");
    symbols_.reserve(size);
    symbols_.push_back({0, kNone});
    for (const auto& [bytes, weight] : pieces) {
      for (size_t i = 0; i < bytes.size() / 2; ++i) symbols_.push_back({weight, Text{bytes}[i]});
      symbols_.push_back({0, kNone});
    }
  }

  void name_units() {
    std::vector<int64_t> counts(1 << 16);
    std::vector<int32_t> ids(1 << 16);
    for (const auto& symbol : symbols_) {
      if (symbol.token != kNone) counts[symbol.token] += symbol.weight;
    }
    for (int unit = 0; unit < 1 << 16; ++unit) {
      if (counts[unit] == 0) continue;
      ids[unit] = uses.size();
      uses.push_back(counts[unit]);
      merges.emplace_back(unit >> 8, unit & 0xFF);
    }
    for (auto& symbol : symbols_) {
      if (symbol.token != kNone) symbol.token = ids[symbol.token];
    }
  }

  // Makes the next token, from left to right. Returns the places at which new pairs may begin, in order.
  std::vector<int32_t> merge(int32_t pair) {
    const int32_t token = uses.size();
    int64_t& made = uses.emplace_back();
    std::vector<int32_t> changed;
    for (size_t i = pairs_[pair].begin; i < pairs_[pair].end; ++i) {
      const int32_t place = places_[i];
      Symbol& left = symbols_[place];
      if (left.pair != pair) continue;
      const int32_t before = place - left.behind;
      Symbol& right = symbols_[place + left.ahead];
      for (Symbol* symbol : {&symbols_[before], &left, &right}) {
        if (symbol->pair != kNone) pairs_[symbol->pair].count -= symbol->weight;
        symbol->pair = kNone;
      }
      left.token = token;
      left.ahead += right.ahead;
      symbols_[place + left.ahead].behind = left.ahead;
      made += left.weight;
      if (changed.empty() || changed.back() != before) changed.push_back(before);
      changed.push_back(place);
    }
    return changed;
  }

  // Makes candidates of the pairs that begin at `places`, which must be all the places of each.
  void enlist(const std::vector<int32_t>& places) {
    std::vector<std::pair<uint64_t, int32_t>> found;
    found.reserve(places.size());
    for (const int32_t place : places) {
      const int32_t left = symbols_[place].token, right = symbols_[place + symbols_[place].ahead].token;
      if (left != kNone && right != kNone) found.emplace_back(uint64_t(left) << 32 | right, place);
    }
    std::sort(found.begin(), found.end());
    for (size_t begin = 0, end = 0; begin < found.size(); begin = end) {
      const uint64_t tokens = found[begin].first;
      int64_t count = 0;
      for (; end < found.size() && found[end].first == tokens; ++end) count += symbols_[found[end].second].weight;
      if (count < fewest_uses_) continue;
      const int32_t pair = pairs_.size();
      pairs_.push_back({count, places_.size(), places_.size() + end - begin});
      queue_.push({count, tokens, pair});
      for (size_t i = begin; i < end; ++i) symbols_[places_.emplace_back(found[i].second)].pair = pair;
    }
  }

  int64_t fewest_uses_;
  std::vector<Symbol> symbols_;
  std::vector<Pair> pairs_;
  std::vector<int32_t> places_;
  std::priority_queue<Candidate> queue_;
};

}  // namespace

void bind_bpe_training(py::module_& module) {
  py::class_<Trainer>(module, "BpeTrainer")
      .def(py::init<const std::vector<py::bytes>&, int64_t>())
      .def("grow", &Trainer::grow)
      .def_readonly("merges", &Trainer::merges)
      .def_readonly("uses", &Trainer::uses);
}
