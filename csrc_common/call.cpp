#include "csrc_common/call.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace apex_adapt {
namespace {

const LayerKernel* first_kernel = nullptr;

const char* name_of(Element element) {
  const char* names[] = {"None", "float32", "float16", "bfloat16", "bool", "int32", "int64"};
  return names[static_cast<int>(element)];
}

std::string listed(const int64_t* values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return "(" + text + ")";
}

[[noreturn]] void refuse(const Argument& x, const std::string& expected) {
  throw std::invalid_argument(std::string(x.name) + " must be " + expected + "; got " +
                              name_of(x.element) + " of shape " + listed(x.sizes, x.rank) +
                              " and strides " + listed(x.strides, x.rank));
}

void require_element(const Argument& x, Element element) {
  if (x.element != element) refuse(x, std::string("of ") + name_of(element));
}

Array as_floats(const Argument& x, Dtype required) {
  if (x.element > Element::bfloat16) refuse(x, "of floats");
  if (required != Dtype::none) require_element(x, static_cast<Element>(required));
  return {x.data, static_cast<Dtype>(x.element)};
}

// Whether the first `rank` dimensions walk through memory in even steps of `step` elements.
bool steps_evenly(const Argument& x, int rank, int64_t step) {
  if (x.numel() == 0) return true;
  for (int i = rank - 1; i >= 0; step *= x.sizes[i--]) {
    if (x.sizes[i] > 1 && x.strides[i] != step) return false;
  }
  return true;
}

void require_contiguous(const Argument& x, int64_t count) {
  if (x.numel() == count && steps_evenly(x, x.rank, 1)) return;
  refuse(x, std::to_string(count) + " contiguous elements");
}

void require_contiguous_rows(const Argument& x) {
  if (x.size(-1) > 1 && x.numel() && x.strides[x.rank - 1] != 1) refuse(x, "of contiguous rows");
}

template <class T>
T* contiguous(const Argument& x, int64_t count, Element element) {
  if (!x.is_given()) return nullptr;
  require_element(x, element);
  require_contiguous(x, count);
  return static_cast<T*>(x.data);
}

Strides strides_of(const Argument& x, Argument::Shape shape) {
  if (x.rank != 4 || !std::equal(shape.begin(), shape.end(), x.sizes, x.sizes + x.rank)) {
    refuse(x, "of shape " + listed(shape.begin(), shape.size()));
  }
  require_contiguous_rows(x);
  return {x.strides[0], x.strides[1], x.strides[2]};
}

}  // namespace

bool Argument::is_given() const { return element != Element::none; }

int64_t Argument::size(int dimension) const {
  if (dimension < -rank || dimension >= rank) refuse(*this, "of more dimensions");
  return sizes[dimension < 0 ? dimension + rank : dimension];
}

int64_t Argument::numel() const { return rank ? count_rows() * sizes[rank - 1] : is_given(); }

int64_t Argument::count_rows() const {
  int64_t count = 1;
  for (int i = 0; i < rank - 1; ++i) count *= sizes[i];
  return count;
}

int Argument::choice(std::initializer_list<const char*> words) const {
  const auto is_text = [&](const char* word) { return text && !strcmp(word, text); };
  const auto found = std::find_if(words.begin(), words.end(), is_text);
  require(found != words.end(), "%s cannot be '%s'", name, text ? text : "");
  return found - words.begin();
}

Array Argument::floats(int64_t count, Dtype required) const {
  if (!is_given()) return {};
  require_contiguous(*this, count);
  return as_floats(*this, required);
}

float* Argument::float32s(int64_t count) const {
  return contiguous<float>(*this, count, Element::float32);
}

int32_t* Argument::int32s(int64_t count) const {
  return contiguous<int32_t>(*this, count, Element::int32);
}

int64_t* Argument::int64s(int64_t count) const {
  return contiguous<int64_t>(*this, count, Element::int64);
}

Rows Argument::rows(int64_t count, int64_t width, Dtype required) const {
  if (!is_given()) return {};
  require_contiguous_rows(*this);
  int64_t stride = width;
  for (int i = 0; i < rank - 1; ++i) {
    if (sizes[i] > 1) stride = strides[i];
  }
  if (count_rows() != count || size(-1) != width || !steps_evenly(*this, rank - 1, stride)) {
    refuse(*this, std::to_string(count) + " evenly spaced rows of " + std::to_string(width));
  }
  return {as_floats(*this, required), stride};
}

Array Argument::strided_floats(Shape shape, Strides& found, Dtype required) const {
  if (!is_given()) return {};
  found = strides_of(*this, shape);
  return as_floats(*this, required);
}

const uint8_t* Argument::strided_bools(Shape shape, Strides& found) const {
  if (!is_given()) return nullptr;
  require_element(*this, Element::boolean);
  found = strides_of(*this, shape);
  return static_cast<const uint8_t*>(data);
}

Call::Call(const Argument* arguments, int count, Place place)
    : place(place), arguments_(arguments), count_(count) {}

Call::~Call() = default;

const Argument& Call::operator[](const char* name) const {
  for (int i = 0; i < count_; ++i) {
    if (!strcmp(arguments_[i].name, name)) return arguments_[i];
  }
  throw std::logic_error(std::string("the kernel asks for '") + name +
                         "', which is no name in the op's schema. Rebuild the extension.");
}

void require(bool condition, const char* format, ...) {
  if (condition) return;
  char message[256];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

void check_range(int64_t index, int64_t count, const char* name, const char* counted) {
  if (0 <= index && index < count) return;
  throw std::out_of_range(std::string(name) + " " + std::to_string(index) +
                          " is out of range for " + std::to_string(count) + " " + counted);
}

const LayerKernel* layer_kernels() { return first_kernel; }

const LayerKernel& find_layer_kernel(const char* op, const char* target) {
  for (const LayerKernel* kernel = first_kernel; kernel; kernel = kernel->next) {
    if (!strcmp(kernel->op, op) && !strcmp(kernel->target, target)) return *kernel;
  }
  throw std::invalid_argument(std::string(op) + " has no kernel for " + target);
}

bool add_layer_kernel(const char* op, const char* target, void (*run)(const Call&)) {
  first_kernel = new LayerKernel{op, target, run, first_kernel};
  return true;
}

}  // namespace apex_adapt
