// How a layer's kernel is found, and how it gets its arguments: by their names in the op's schema.
//
// A kernel states the size that it assumes of each tensor, and gets an exception rather than an
// address if the tensor differs. So no caller can make a kernel read out of bounds.
//
// The functions are compiled in call.cpp, so that none is built for a wider instruction set.
#pragma once

#include <initializer_list>

#include "csrc_common/table.h"

namespace apex_adapt {

// The floats have the codes of Dtype.
enum class Element : int { none, float32, float16, bfloat16, boolean, int32, int64 };

// Those of a 4-D tensor whose last dimension is contiguous, in elements.
struct Strides {
  int64_t first, second, third;

  APEX_INLINE int64_t operator()(int64_t i, int64_t j, int64_t k) const {
    return i * first + j * second + k * third;
  }
};

// Contiguous rows that lie a fixed number of elements apart.
struct Rows {
  Array first;
  int64_t stride;

  APEX_INLINE Array operator[](int64_t row) const { return first + row * stride; }
};

// Room for the first stage of sums over rows: [sums, bands, width]. It starts uninitialized.
struct Partials {
  int64_t bands;
  float* data;
};

// One argument or result. A tensor that is None gives an absent Array, or a null pointer.
// An address is aligned only to its element.
struct Argument {
  static constexpr int kMaxRank = 16;

  const char* name;

  double number;    // a float
  int64_t integer;  // an int or a bool
  const char* text;

  Element element;
  void* data;
  int rank;
  int64_t sizes[kMaxRank], strides[kMaxRank];

  bool is_given() const;              // whether it is a tensor, and not None
  int64_t size(int dimension) const;  // a negative dimension counts from the end
  int64_t numel() const;
  int64_t count_rows() const;  // the product of all sizes but the last
  int choice(std::initializer_list<const char*> words) const;  // the index of `text`

  // `count` contiguous elements. The floats may have any dtype, unless one is `required`.
  Array floats(int64_t count, Dtype required = Dtype::none) const;
  float* float32s(int64_t count) const;
  int32_t* int32s(int64_t count) const;
  int64_t* int64s(int64_t count) const;

  // Floats with any even spacing of their rows.
  Rows rows(int64_t count, int64_t width, Dtype required = Dtype::none) const;

  // A 4-D tensor of this shape, with any strides in its first three dimensions.
  using Shape = std::initializer_list<int64_t>;
  Array strided_floats(Shape, Strides&, Dtype required = Dtype::none) const;
  const uint8_t* strided_bools(Shape, Strides&) const;
};

// Where a kernel runs.
struct Place {
  int processors;  // a CPU's threads, or a GPU's multiprocessors
  int device;
  uintptr_t stream;
};

class Call {
 public:
  Call(const Argument* arguments, int count, Place place);
  virtual ~Call();

  const Argument& operator[](const char* name) const;

  // Uninitialized memory on the call's device, for the work that the call runs or queues.
  virtual float* scratch(int64_t count) const = 0;

  const Place place;

 private:
  const Argument* arguments_;
  int count_;
};

// Throw what Python sees as a ValueError, and as an IndexError that reads "label 9 is out of range
// for 4 classes".
void require(bool condition, const char* format, ...) __attribute__((format(printf, 2, 3)));
void check_range(int64_t index, int64_t count, const char* name, const char* counted);

struct LayerKernel {
  const char* op;
  const char* target;  // an instruction set, or "cuda"
  void (*run)(const Call&);
  const LayerKernel* next;
};

// The kernels of this extension, as a linked list.
const LayerKernel* layer_kernels();
const LayerKernel& find_layer_kernel(const char* op, const char* target);
bool add_layer_kernel(const char* op, const char* target, void (*run)(const Call&));

// Defines and registers the kernel of an op: APEX_LAYER_KERNEL(norm)(const Call& call) { ... }
// Registering only passes three addresses, so it is safe on a processor that cannot run the kernel.
#define APEX_LAYER_KERNEL(op)                                                           \
  void run_##op(const Call&);                                                           \
  [[maybe_unused]] const bool has_##op = add_layer_kernel(#op, kLayerTarget, run_##op); \
  void run_##op

}  // namespace apex_adapt
