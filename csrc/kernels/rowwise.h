// Operations on one row. They may read and write its padding.
#pragma once

static void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(a + i) + load<Floats>(b + i));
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

static void gelu(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, gelu_tanh(load<Floats>(x + i)));
}

template <Floats (*kActivation)(Floats)>
static void gate(const float* gate, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, kActivation(load<Floats>(gate + i)) * load<Floats>(up + i));
}

static void rotate(const float* __restrict x, const float* __restrict angles, int dim, int width,
                   float* __restrict out) {
  const int half = dim / 2;
  for (int head = 0; head < width; head += dim)
    for (int i = 0; i < half; i++) {
      const float first = x[head + i], second = x[head + half + i], cosine = angles[i], sine = angles[half + i];
      out[head + i] = first * cosine - second * sine;
      out[head + half + i] = second * cosine + first * sine;
    }
}
