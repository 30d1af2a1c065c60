// Operations on one row. They may read and write its padding.
#pragma once

static void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(a + i) + load<Floats>(b + i));
}

static void rms_norm(const float* x, const float* weight, float epsilon, int width, float* out) {
  const float squares = ordered_sum(width, [x](int i) { return load<Floats>(x + i) * load<Floats>(x + i); });
  const float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(x + i) * scale * load<Floats>(weight + i));
}

static void silu_gate(const float* gate, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load<Floats>(gate + i), decay = exp_negative(-magnitude(x));
    store(out + i, (x < 0.f ? x * decay : x) / (1.f + decay) * load<Floats>(up + i));
  }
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
