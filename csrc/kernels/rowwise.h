// Kernels that work on one row. They may read and write its padding.
#pragma once

static void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(a + i) + load<Floats>(b + i));
}

static void multiply(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(a + i) * load<Floats>(b + i));
}

static void add_product(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, mul_add(load<Floats>(a + i), load<Floats>(b + i), load<Floats>(out + i)));
}

static void add_scaled(const float* x, float factor, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, mul_add(load<Floats>(x + i), splat(factor), load<Floats>(out + i)));
}

static void affine(const float* x, const float* scale, const float* shift, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, load<Floats>(x + i) * load<Floats>(scale + i) + load<Floats>(shift + i));
}

static void centre(const float* x, int width, float* out) {
  const float mean = ordered_sum(width, [x](int i) { return load<Floats>(x + i); }) / width;
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(x + i) - mean);
}

static void rms_norm(const float* x, const float* weight, float epsilon, int width, float* out) {
  const float squares = ordered_sum(width, [x](int i) { return load<Floats>(x + i) * load<Floats>(x + i); });
  const float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(x + i) * scale * load<Floats>(weight + i));
}

// x * sigmoid(y)
FORECHECK_INLINE Floats times_sigmoid(Floats x, Floats y) {
  const Floats decay = exp_negative(-magnitude(y));
  return (y < 0.f ? x * decay : x) / (1.f + decay);
}

static Floats silu(Floats x) { return times_sigmoid(x, x); }

// GELU's tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y).
static Floats gelu_tanh(Floats x) { return times_sigmoid(x, 1.5957691216f * x * (1.f + 0.044715f * x * x)); }

static Floats sigmoid(Floats x) { return times_sigmoid(splat(1.f), x); }

static Floats squared_relu(Floats x) { return x < 0.f ? Floats{} : x * x; }

template <Floats (*kActivation)(Floats)>
static void activate(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, kActivation(load<Floats>(x + i)));
}

// cap * tanh(x / cap)
static void soft_cap(const float* x, float cap, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, times_sigmoid(splat(2 * cap), load<Floats>(x + i) * (2 / cap)) - cap);
}

template <Floats (*kActivation)(Floats)>
static void gate(const float* gate, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, kActivation(load<Floats>(gate + i)) * load<Floats>(up + i));
}

// The order of the operands of `min_of` and `max_of` lets NaN through.
static void clamped_gate(const float* gate, const float* up, float alpha, float limit, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats clamped = min_of(splat(limit), load<Floats>(gate + i));
    const Floats value = min_of(splat(limit), max_of(splat(-limit), load<Floats>(up + i)));
    store(out + i, times_sigmoid(clamped, clamped * alpha) * (value + 1.f));
  }
}

static void rotate(const float* __restrict x, const float* __restrict angles, int dim, int head_dim, int width,
                   float* __restrict out) {
  const int half = dim / 2;
  for (int head = 0; head < width; head += head_dim) {
    for (int i = 0; i < half; i++) {
      const float first = x[head + i], second = x[head + half + i], cosine = angles[i], sine = angles[half + i];
      out[head + i] = first * cosine - second * sine;
      out[head + half + i] = second * cosine + first * sine;
    }
    for (int i = dim; i < head_dim; i++) out[head + i] = x[head + i];
  }
}

static void hadamard(const float* x, int size, int width, float* out) {
  const float gain = 1 / __builtin_sqrtf(float(size));
  for (int i = 0; i < width; i++) out[i] = x[i] * gain;
  for (int gap = 1; gap < size; gap *= 2)
    for (int start = 0; start < width; start += 2 * gap)
      for (int i = start; i < start + gap; i++) {
        const float a = out[i], b = out[i + gap];
        out[i] = a + b, out[i + gap] = a - b;
      }
}
