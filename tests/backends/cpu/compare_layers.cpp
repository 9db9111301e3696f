// Replays recorded calls of the layer ops on the kernels named by CANDIDATE, beside the scalar
// ones, which the conformance suite checks against float64. recorded_layer_calls.py writes the
// input. Every tensor is an allocation of its exact size, for a sanitizer to guard.
#include <cstdio>
#include <deque>
#include <iostream>
#include <string>
#include <vector>

#define ISA CANDIDATE
#include "csrc_cpu/layer.h"

using namespace apex_adapt;
using namespace apex_adapt::cpu;

namespace {

struct Recorded {
  Argument argument{};
  std::string name, text;
  std::vector<char> bytes;
};

Recorded read_argument() {
  Recorded x;
  int element;
  size_t length;
  std::cin >> x.name >> x.argument.number >> x.argument.integer >> x.text >> element;
  std::cin >> x.argument.rank;
  for (int i = 0; i < x.argument.rank; ++i)
    std::cin >> x.argument.sizes[i] >> x.argument.strides[i];
  (std::cin >> length).ignore();
  x.argument.element = static_cast<Element>(element);
  x.bytes.resize(length);
  std::cin.read(x.bytes.data(), length);
  return x;
}

class Replay : public Call {
 public:
  Replay(const std::vector<Argument>& all) : Call(all.data(), all.size(), {1, 0, 0}) {}
  float* scratch(int64_t count) const override { return memory_.emplace_back(count).data(); }

 private:
  mutable std::deque<std::vector<float>> memory_;
};

std::vector<Recorded> replayed(const std::string& op, const char* isa, std::vector<Recorded> all) {
  std::vector<Argument> arguments;
  for (Recorded& x : all) {
    x.argument.name = x.name.c_str(), x.argument.text = x.text.c_str();
    x.argument.data = x.bytes.data();
    arguments.push_back(x.argument);
  }
  find_layer_kernel(op.c_str(), isa).run(Replay(arguments));
  return all;
}

bool agree(const Recorded& first, const Recorded& second) {
  if (first.bytes == second.bytes) return true;
  if (first.argument.element > Element::bfloat16) return false;
  const Dtype dtype = static_cast<Dtype>(first.argument.element);
  const int64_t length = first.bytes.size() / size_of(dtype);
  const auto value = [&](const Recorded& x, int64_t i) {
    return Lanes{i, 1}.load(Array{x.argument.data, dtype})[0];
  };
  float largest = 0;
  for (int64_t i = 0; i < length; ++i) {
    if (isfinite(value(first, i))) largest = fmaxf(largest, fabsf(value(first, i)));
  }
  const float tolerance = dtype == Dtype::float32 ? 1e-4f : 1e-2f;
  for (int64_t i = 0; i < length; ++i) {
    const float a = value(first, i), b = value(second, i);
    if (a == b || (isnan(a) && isnan(b))) continue;
    if (!(fabsf(a - b) <= tolerance * fabsf(a) + 2e-5f * largest + 1e-7f)) return false;
  }
  return true;
}

}  // namespace

int main() {
  int cases = 0, failures = 0;
  std::string op;
  for (size_t count; std::cin >> op >> count; ++cases) {
    std::vector<Recorded> given;
    while (given.size() < count) given.push_back(read_argument());
    const auto ours = replayed(op, kLayerTarget, given), scalar = replayed(op, "scalar", given);
    for (size_t i = 0; i < count; ++i) {
      if (agree(scalar[i], ours[i])) continue;
      std::fprintf(stderr, "case %d: %s of %s differs\n", cases, given[i].name.c_str(), op.c_str());
      ++failures;
    }
  }
  std::printf("%d cases, %d differ\n", cases, failures);
  return failures != 0;
}
