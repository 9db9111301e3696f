// What a traversal needs to know of a row whose state is narrow, on any device.
#pragma once

#include <type_traits>

#include "csrc_common/formats.h"
#include "csrc_common/rules.h"

namespace apex_adapt {

// The rules that take narrow state.
template <class Rule>
constexpr bool kTakesNarrow = !Rule::kByChannel && !Rule::kHasScalar;

template <class Rule>
void require_fit(const Table& table) {
  if (table.places && !(kTakesNarrow<Rule> && table.columns[kStep].addresses)) {
    throw std::invalid_argument("narrow state needs a rule that takes it, and step counts");
  }
}

constexpr int kGroup = 256;  // the most elements that share a scale

// A tensor's groups, which start afresh every `width` elements.
class Grouping {
 public:
  APEX_INLINE Grouping(int64_t length, uint32_t width)
      : length_(length), width_(width), per_width_((width + kGroup - 1) / kGroup) {}

  // How many groups start before `element`. A chunk takes the groups that start in it.
  APEX_INLINE uint32_t before(int64_t element) const {
    const int64_t at = element < length_ ? element : length_;
    if (width_ == kGroup) return (at + kGroup - 1) / kGroup;
    return at / width_ * per_width_ + (at % width_ + kGroup - 1) / kGroup;
  }

  struct Extent {
    int64_t start;
    int length;
  };

  APEX_INLINE Extent operator[](uint32_t group) const {
    const uint32_t line = per_width_ == 1 ? group : group / per_width_;
    const uint32_t offset = (group - line * per_width_) * kGroup;
    const int64_t start = int64_t{line} * width_ + offset;
    const int64_t most = smaller<uint32_t>(width_ - offset, kGroup);
    return {start, static_cast<int>(smaller(most, length_ - start))};
  }

 private:
  int64_t length_;
  uint32_t width_, per_width_;
};

// The formats of a row's columns.
template <int kSlots>
struct Formats {
  WeightFormat param;
  Dtype grad;
  MomentFormat slots[kSlots];

  // `dtype_of` takes an UpdateColumn.
  template <class DtypeOf>
  static APEX_INLINE Formats of(DtypeOf dtype_of) {
    Formats result{{dtype_of(kParam), dtype_of(kRemainder)}, dtype_of(kGrad), {}};
    for (int i = 0; i < kSlots; ++i) result.slots[i] = {dtype_of(kFirstSlot + i)};
    return result;
  }

  APEX_INLINE bool operator==(const Formats& other) const {
    bool same = param.weight == other.param.weight && param.remainder == other.param.remainder &&
                grad == other.grad;
    for (int i = 0; i < kSlots; ++i) same &= slots[i].dtype == other.slots[i].dtype;
    return same;
  }

  // Rounding may leave a second moment smaller than its first allows, and so make a step too large.
  // `floor` is the least second moment for a first moment of 1, or 0 for a rule without the two.
  template <class F>
  APEX_INLINE void bound(F (&x)[kSlots], float floor) const {
    if constexpr (kSlots > 1) {
      if (floor > 0 && slots[1].dtype != Dtype::float32) x[1] = larger(floor * x[0] * x[0], x[1]);
    }
  }
};

// Formats that the compiler knows, and formats that a loop tells apart as it runs.
template <int kSlots, Dtype kWeight, Dtype kLow, Dtype kFirst, Dtype kLater>
struct FixedFormats {
  static APEX_INLINE Formats<kSlots> get() {
    return Formats<kSlots>::of([](int column) {
      if (column == kRemainder) return kWeight == Dtype::float32 ? Dtype::none : kLow;
      if (column < kFirstSlot) return kWeight;
      return column == kFirstSlot ? kFirst : kLater;
    });
  }
};

template <int kSlots>
struct AnyFormats {
  Formats<kSlots> formats;

  APEX_INLINE Formats<kSlots> get() const { return formats; }
};

// Calls `body` if the formats are those of storage="16bit" or "8bit", for weights of `kWeight`.
template <Dtype kWeight, int kSlots, class Body>
APEX_INLINE bool with_named_storage(const Formats<kSlots>& formats, Body body) {
  using In16Bits = FixedFormats<kSlots, kWeight, Dtype::int16, Dtype::bfloat16, Dtype::bfloat16>;
  using In8Bits = FixedFormats<kSlots, kWeight, Dtype::int8, Dtype::int8, Dtype::uint8>;
  if (formats == In16Bits::get()) return body(In16Bits{}), true;
  if (formats == In8Bits::get()) return body(In8Bits{}), true;
  return false;
}

template <class Rule, class... Listed>
constexpr bool kIsOneOf = (std::is_same_v<Rule, Listed> || ...);

// A loop per mix of formats is slow to compile, so only the common rules get them.
template <class Rule, class Body>
APEX_INLINE void with_formats(const Formats<Rule::kSlots>& formats, Body body) {
  if constexpr (kIsOneOf<Rule, Adam, Lamb, Sgd, Lion>) {
    if (with_named_storage<Dtype::bfloat16>(formats, body)) return;
  }
  if constexpr (kIsOneOf<Rule, Adam>) {
    if (with_named_storage<Dtype::float16>(formats, body)) return;
    if (with_named_storage<Dtype::float32>(formats, body)) return;
  }
  body(AnyFormats<Rule::kSlots>{formats});
}

}  // namespace apex_adapt
