// The update rules, per element. T is float or a SIMD register of floats.
//
// A rule is built once per tensor, from its group's options and what is known of that tensor, and
// is then applied to each element's parameter, gradient and state slots. An absent slot reads as 0.
// Names, options and slots mirror those of the Python `Rule` of that name, in its order.
#pragma once

#include <string.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "csrc_common/norm.h"
#include "csrc_common/table.h"

namespace apex_adapt {

// A factor of zero wipes a sum that has overflowed, which a plain product would turn into NaN.
template <class T>
APEX_INLINE T scaled(T x, float factor) {
  return factor == 0 ? T{} : x * factor;
}

// A master follows outside writes: a model weight that is not the rounded master replaces it.
template <class T>
APEX_INLINE T adopt(T master, T rounded_master, T weight) {
  return weight == rounded_master ? master : weight;
}

constexpr int kMaxSums = 4;

struct Sums {
  float values[kMaxSums];
};

struct PerTensor {
  int step = 0;  // it counts this update
  Sums sums{};
  float scalar = 0;
};

// A rule overrides what differs.
struct RuleTraits {
  // With sums, a first pass adds up `terms` over each tensor, or over each of its channels.
  static constexpr int kSums = 0;
  static constexpr bool kByChannel = false;
  // With a scalar, each tensor has one number of state, which the update sets to `scalar()`.
  static constexpr bool kHasScalar = false;
  static constexpr bool kWritesParam = true;

  APEX_INLINE Norm norm() const { return {2}; }  // how terms merge
};

// The columns after a rule's slots hold one address per row. Widths are held in place of one.
template <class Rule>
struct RuleColumns {
  static constexpr int kSums = kFirstSlot + Rule::kSlots, kWidths = kSums, kScalar = kSums + 1;
  static constexpr int kCount = kSums + (Rule::kSums > 0) + Rule::kHasScalar;
};

// One running average of the gradient, and one of its square.
class Moments {
 public:
  APEX_INLINE Moments(double beta1, double beta2, bool averages = true)
      : beta1_(beta1), beta2_(beta2), gain1_(averages ? 1 - beta1 : 1), gain2_(1 - beta2) {}

  template <class T>
  APEX_INLINE T first(T m, T g) const {
    return beta1_ * m + gain1_ * g;
  }

  template <class T>
  APEX_INLINE T second(T v, T g) const {
    return beta2_ * v + gain2_ * g * g;
  }

 private:
  float beta1_, beta2_, gain1_, gain2_;
};

// What an average that started at zero must be divided by.
APEX_INLINE double bias(double beta, int step, bool corrects = true) {
  return corrects ? 1 - pow(beta, step) : 1;
}

class Adam : public RuleTraits {
 public:
  static constexpr const char* kName = "adam";
  static constexpr int kSlots = 2;

  struct Options {
    double lr, beta1, beta2, eps, weight_decay, decoupled, bias_correction;
  };

  APEX_INLINE Adam(const Options& o, const PerTensor& t)
      : moments_(o.beta1, o.beta2),
        eps_(o.eps),
        l2_(o.decoupled ? 0 : o.weight_decay),
        keep_(o.decoupled ? 1 - o.lr * o.weight_decay : 1),
        step_size_(o.lr / bias(o.beta1, t.step, o.bias_correction)),
        debias_(1 / sqrt(bias(o.beta2, t.step, o.bias_correction))) {}

  // A third slot is AMSGrad's.
  template <class T, int kGiven>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kGiven]) const {
    T &m = slots[0], &v = slots[1], &divisor = slots[kGiven - 1];
    if (l2_ != 0) g += l2_ * p;
    m = moments_.first(m, g);
    v = moments_.second(v, g);
    if constexpr (kGiven == 3) divisor = divisor > v ? divisor : v;
    p = keep_ * p - step_size_ * m / (Math<T>::sqrt(divisor) * debias_ + eps_);
  }

 private:
  Moments moments_;
  float eps_, l2_, keep_, step_size_, debias_;
};

struct Amsgrad : Adam {
  static constexpr const char* kName = "amsgrad";
  static constexpr int kSlots = 3;

  using Adam::Adam;
};

class BertAdam : public Adam {
 public:
  static constexpr const char* kName = "bert_adam";

  struct Options {
    double lr, beta1, beta2, eps, weight_decay, schedule, warmup, total_steps;
  };

  APEX_INLINE BertAdam(const Options& o, const PerTensor& t)
      : Adam({o.lr * rate(o, t.step - 1), o.beta1, o.beta2, o.eps, o.weight_decay, 1, 0}, t) {}

 private:
  enum Schedule { kLinear, kConstant, kCosine, kPoly };

  static APEX_INLINE double rate(const Options& o, int steps_taken) {
    if (o.total_steps < 0) return 1;
    const double x = steps_taken / o.total_steps;
    if (x < o.warmup) return x / o.warmup;
    if (o.schedule == kLinear) return fmax((x - 1) / (o.warmup - 1), 0.0);
    if (o.schedule == kCosine) return (1 + cos_pi(x)) / 2;
    return o.schedule == kPoly ? sqrt(fmax(1 - x, 0.0)) : 1;
  }
};

class Sgd : public RuleTraits {
 public:
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = 1;

  struct Options {
    double lr, momentum, dampening, weight_decay, nesterov, decay_after_momentum;
  };

  APEX_INLINE Sgd(const Options& o, const PerTensor& t)
      : lr_(o.lr),
        momentum_(o.momentum),
        gain_(1 - o.dampening),
        decay_before_(o.decay_after_momentum ? 0 : o.weight_decay),
        decay_after_(o.decay_after_momentum ? o.weight_decay : 0),
        nesterov_(o.nesterov),
        first_(t.step == 1) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T& buffer = slots[0];
    if (decay_before_ != 0) g += decay_before_ * p;
    if (momentum_ != 0) {
      buffer = first_ ? g : momentum_ * buffer + gain_ * g;
      g = nesterov_ ? g + momentum_ * buffer : buffer;
    }
    if (decay_after_ != 0) g += decay_after_ * p;
    p -= lr_ * g;
  }

 private:
  float lr_, momentum_, gain_, decay_before_, decay_after_;
  bool nesterov_, first_;
};

class Adagrad : public RuleTraits {
 public:
  static constexpr const char* kName = "adagrad";
  static constexpr int kSlots = 1;

  struct Options {
    double lr, eps, weight_decay, decoupled;
  };

  APEX_INLINE Adagrad(const Options& o, const PerTensor&)
      : lr_(o.lr),
        eps_(o.eps),
        l2_(o.decoupled ? 0 : o.weight_decay),
        keep_(o.decoupled ? 1 - o.lr * o.weight_decay : 1) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T& sum = slots[0];
    if (l2_ != 0) g += l2_ * p;
    sum += g * g;
    p = keep_ * p - lr_ * g / (Math<T>::sqrt(sum) + eps_);
  }

 private:
  float lr_, eps_, l2_, keep_;
};

class Adadelta : public RuleTraits {
 public:
  static constexpr const char* kName = "adadelta";
  static constexpr int kSlots = 2;

  struct Options {
    double lr, rho, eps, weight_decay;
  };

  APEX_INLINE Adadelta(const Options& o, const PerTensor&)
      : moments_(o.rho, o.rho), lr_(o.lr), eps_(o.eps), l2_(o.weight_decay) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T &square_avg = slots[0], &acc_delta = slots[1];
    if (l2_ != 0) g += l2_ * p;
    square_avg = moments_.second(square_avg, g);
    const T delta = g * Math<T>::sqrt((acc_delta + eps_) / (square_avg + eps_));
    acc_delta = moments_.second(acc_delta, delta);
    p -= lr_ * delta;
  }

 private:
  Moments moments_;
  float lr_, eps_, l2_;
};

class Rmsprop : public RuleTraits {
 public:
  static constexpr const char* kName = "rmsprop";
  static constexpr int kSlots = 3;

  struct Options {
    double lr, alpha, eps, weight_decay, momentum, centered;
    double eps_inside_sqrt, decoupled, lr_in_momentum;
  };

  APEX_INLINE Rmsprop(const Options& o, const PerTensor&)
      : moments_(o.alpha, o.alpha),
        momentum_(o.momentum),
        eps_inside_(o.eps_inside_sqrt ? o.eps : 0),
        eps_outside_(o.eps_inside_sqrt ? 0 : o.eps),
        l2_(o.decoupled ? 0 : o.weight_decay),
        keep_(o.decoupled ? 1 - o.weight_decay : 1),
        lr_inside_(o.lr_in_momentum ? o.lr : 1),
        lr_outside_(o.lr_in_momentum ? 1 : o.lr),
        centered_(o.centered) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T &square_avg = slots[0], &buffer = slots[1], &grad_avg = slots[2];
    if (l2_ != 0) g += l2_ * p;
    T variance = square_avg = moments_.second(square_avg, g);
    if (centered_) {
      grad_avg = moments_.first(grad_avg, g);
      variance -= grad_avg * grad_avg;
    }
    T change = lr_inside_ * g / (Math<T>::sqrt(variance + eps_inside_) + eps_outside_);
    if (momentum_ != 0) change = buffer = momentum_ * buffer + change;
    p = keep_ * p - lr_outside_ * change;
  }

 private:
  Moments moments_;
  float momentum_, eps_inside_, eps_outside_, l2_, keep_, lr_inside_, lr_outside_;
  bool centered_;
};

// Both passes work the update out from the old state, so it is never stored.
class Lamb : public RuleTraits {
 public:
  static constexpr const char* kName = "lamb";
  static constexpr int kSlots = 2, kSums = 2;

  struct Options {
    double lr, beta1, beta2, eps, weight_decay, decoupled, bias_correction;
    double grad_averaging, adapts, max_param_norm;
  };

  APEX_INLINE Lamb(const Options& o, const PerTensor& t)
      : moments_(o.beta1, o.beta2, o.grad_averaging),
        eps_(o.eps),
        l2_(o.decoupled ? 0 : o.weight_decay),
        decay_(o.decoupled ? o.weight_decay : 0),
        debias1_(1 / bias(o.beta1, t.step, o.bias_correction)),
        debias2_(1 / sqrt(bias(o.beta2, t.step, o.bias_correction))),
        step_size_(o.lr) {
    const float param = sqrtf(t.sums.values[0]), update = sqrtf(t.sums.values[1]);
    if (o.adapts && param != 0 && update != 0) {
      step_size_ *= fminf(param, o.max_param_norm) / update;
    }
  }

  template <class T>
  APEX_INLINE void terms(T p, T g, T (&slots)[kSlots], T (&out)[kSums]) const {
    const T update = advance(p, g, slots);
    out[0] = p * p;
    out[1] = update * update;
  }

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    p -= step_size_ * advance(p, g, slots);
  }

 private:
  template <class T>
  APEX_INLINE T advance(T p, T g, T (&slots)[kSlots]) const {
    T &m = slots[0], &v = slots[1];
    if (l2_ != 0) g += l2_ * p;
    m = moments_.first(m, g);
    v = moments_.second(v, g);
    return debias1_ * m / (Math<T>::sqrt(v) * debias2_ + eps_) + decay_ * p;
  }

  Moments moments_;
  float eps_, l2_, decay_, debias1_, debias2_, step_size_;
};

class NovoGrad : public RuleTraits {
 public:
  static constexpr const char* kName = "novograd";
  static constexpr int kSlots = 1, kSums = 1;
  static constexpr bool kHasScalar = true;  // the running norm of the gradient

  struct Options {
    double lr, beta1, beta2, eps, weight_decay, bias_correction;
    double grad_averaging, reg_inside_moment, uses_max_norm, init_zero;
  };

  APEX_INLINE NovoGrad(const Options& o, const PerTensor& t)
      : moments_(o.beta1, o.beta2, o.grad_averaging),
        uses_max_norm_(o.uses_max_norm),
        inside_(o.reg_inside_moment),
        decay_(o.weight_decay),
        lr_(o.lr),
        debias_(1 / bias(o.beta1, t.step, o.bias_correction)) {
    const double now = t.sums.values[0], scalar = t.scalar;
    const double before = uses_max_norm_ ? scalar : scalar * scalar;
    const double mean = t.step == 1 && !o.init_zero ? now : o.beta2 * before + (1 - o.beta2) * now;
    running_norm_ = uses_max_norm_ ? mean : sqrt(mean);
    inverse_ = 1 / (running_norm_ / sqrt(bias(o.beta2, t.step, o.bias_correction)) + o.eps);
  }

  APEX_INLINE Norm norm() const { return {uses_max_norm_ ? INFINITY : 2}; }
  APEX_INLINE float scalar() const { return running_norm_; }

  template <class T>
  APEX_INLINE void terms(T, T g, T (&)[kSlots], T (&out)[kSums]) const {
    out[0] = uses_max_norm_ ? Math<T>::abs(g) : g * g;
  }

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T& m = slots[0];
    m = moments_.first(m, inside_ ? g * inverse_ + decay_ * p : g);
    p -= lr_ * (inside_ ? debias_ * m : debias_ * m * inverse_ + decay_ * p);
  }

 private:
  Moments moments_;
  bool uses_max_norm_, inside_;
  float decay_, lr_, debias_, running_norm_, inverse_;
};

// Projecting the update off the parameter takes a multiple of the parameter from it. So all that
// the sums decide is how much of the parameter each channel keeps.
class AdamP : public RuleTraits {
 public:
  static constexpr const char* kName = "adamp";
  static constexpr int kSlots = 2, kSums = 4;
  static constexpr bool kByChannel = true;

  struct Options {
    double lr, beta1, beta2, eps, weight_decay, delta, wd_ratio, nesterov;
  };

  APEX_INLINE AdamP(const Options& o, const PerTensor& t)
      : keep(1 - o.lr * o.weight_decay),
        moments_(o.beta1, o.beta2),
        eps_(o.eps),
        delta_(o.delta),
        keep_projected_(1 - o.lr * o.weight_decay * o.wd_ratio),
        step_size_(o.lr / bias(o.beta1, t.step)),
        debias_(1 / sqrt(bias(o.beta2, t.step))),
        nesterov_(o.nesterov) {}

  template <class T>
  APEX_INLINE void terms(T p, T g, T (&slots)[kSlots], T (&out)[kSums]) const {
    out[kGradParam] = g * p;
    out[kGradGrad] = g * g;
    out[kParamParam] = p * p;
    out[kParamUpdate] = p * advance(g, slots);
  }

  APEX_INLINE float cosine(const Sums& sums) const {
    return fabsf(sums.values[kGradParam]) / (size(sums, kGradGrad) * size(sums, kParamParam));
  }

  APEX_INLINE bool projects(float largest_cosine, int64_t length) const {
    return largest_cosine < delta_ / sqrtf(length);
  }

  APEX_INLINE float keep_if_projected(const Sums& sums) const {
    const float param = size(sums, kParamParam);
    return keep_projected_ + step_size_ * (sums.values[kParamUpdate] / param / param);
  }

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    p = keep * p - step_size_ * advance(g, slots);
  }

  float keep;

 private:
  enum { kGradParam, kGradGrad, kParamParam, kParamUpdate };

  APEX_INLINE float size(const Sums& sums, int of) const { return sqrtf(sums.values[of]) + eps_; }

  template <class T>
  APEX_INLINE T advance(T g, T (&slots)[kSlots]) const {
    T &m = slots[0], &v = slots[1];
    m = moments_.first(m, g);
    v = moments_.second(v, g);
    return (nesterov_ ? moments_.first(m, g) : m) / (Math<T>::sqrt(v) * debias_ + eps_);
  }

  Moments moments_;
  float eps_, delta_, keep_projected_, step_size_, debias_;
  bool nesterov_;
};

class Lion : public RuleTraits {
 public:
  static constexpr const char* kName = "lion";
  static constexpr int kSlots = 1;

  struct Options {
    double lr, beta1, beta2, weight_decay;
  };

  APEX_INLINE Lion(const Options& o, const PerTensor&)
      : direction_(o.beta1, 0),
        momentum_(o.beta2, 0),
        lr_(o.lr),
        keep_(1 - o.lr * o.weight_decay) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T g, T (&slots)[kSlots]) const {
    T& m = slots[0];
    const T direction = direction_.first(m, g), zero{};
    p = keep_ * p - (direction > 0 ? zero + lr_ : direction < 0 ? zero - lr_ : zero);
    m = momentum_.first(m, g);
  }

 private:
  Moments direction_, momentum_;
  float lr_, keep_;
};

// The average of a weight, which ignores the gradient.
class Average : public RuleTraits {
 public:
  static constexpr const char* kName = "average";
  static constexpr int kSlots = 1;
  static constexpr bool kWritesParam = false;

  struct Options {
    double lr;
  };

  APEX_INLINE Average(const Options& o, const PerTensor&) : rate_(o.lr) {}

  template <class T>
  APEX_INLINE void operator()(T& p, T, T (&slots)[kSlots]) const {
    slots[0] += rate_ * (p - slots[0]);
  }

 private:
  float rate_;
};

// Options arrive as one number for each of their doubles.
using Numbers = std::vector<double>;

template <class Options>
Options from_numbers(const Numbers& numbers) {
  if (numbers.size() * sizeof(double) != sizeof(Options)) {
    throw std::invalid_argument("these options are not the rule's");
  }
  Options options;
  memcpy(&options, numbers.data(), sizeof options);
  return options;
}

template <class Rule>
struct Tag {
  using type = Rule;
};

template <class... Each>
struct RuleList {
  // A struct with an Entry for each rule. Convert it to `Entry<Rule>` to get that one.
  template <template <class> class Entry>
  struct Map : Entry<Each>... {};

  template <template <class> class Entry, class Make>
  static constexpr Map<Entry> map(Make make) {
    return {make(Tag<Each>{})...};
  }

  template <class Visit>
  static void each(Visit visit) {
    (visit(Tag<Each>{}), ...);
  }

  template <class Visit>
  static void with(const std::string& name, Visit visit) {
    const bool found = ((name == Each::kName && (visit(Tag<Each>{}), true)) || ...);
    if (!found) throw std::invalid_argument("this build has no rule " + name + "; rebuild it");
  }
};

using Rules = RuleList<Adam, Amsgrad, BertAdam, Sgd, Adagrad, Adadelta, Rmsprop, Lamb, NovoGrad,
                       AdamP, Lion, Average>;

}  // namespace apex_adapt
