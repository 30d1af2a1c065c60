// The layout of a head's keys and values in a page of the KV cache, at 16 or 8 bits.
#pragma once

// The elements of the 8-bit cache. Each key and each value has one scale.
struct Int8 {
  using Element = int8_t;
  FORECHECK_INLINE Floats read(const void* source) { return to_floats(load_bytes(source)); }
  FORECHECK_INLINE void write(Element* target, Floats v) { store_bytes(target, round_away(v)); }
};

template <class Stored>
struct Cache : Stored {
  using Element = typename Stored::Element;
  static constexpr bool kHasScales = sizeof(Element) == 1, kIsLatent = false;

  FORECHECK_INLINE Element* keys(const KvHead& head, int page) {
    return reinterpret_cast<Element*>(head.pages[page] + head.offset);
  }

  FORECHECK_INLINE Element* value(const KvHead& head, int slot) {
    return keys(head, slot / kPageSlots) + (kPageSlots + slot % kPageSlots) * head.padded_dim;
  }

  // The scale of the slot's value lies kPageSlots floats after that of its key.
  FORECHECK_INLINE float* key_scale(const KvHead& head, int slot) {
    return reinterpret_cast<float*>(keys(head, slot / kPageSlots) + 2 * kPageSlots * head.padded_dim) +
           slot % kPageSlots;
  }

  // The scale is NaN if an element is not finite, so that rounding cannot hide the fault.
  static float scale_of(const float* x, int dim) {
    Floats largest = {}, nan_check = {};
    for (int d = 0; d < dim; d += kLanes) {
      const Floats v = mask_tail(load<Floats>(x + d), dim - d, 0);
      largest = max_of(largest, magnitude(v)), nan_check += v * 0.f;
    }
    return reduce_max(largest) / 127 + reduce_sum(nan_check);
  }

  // F16 elements saturate, since one infinite key would ruin every later token. NaN passes through.
  FORECHECK_INLINE void round(const float* source, int count, float scale, Element* target) {
    const Floats v = mask_tail(load<Floats>(source), count, 0);
    if constexpr (kHasScales)
      Stored::write(target, scale == scale ? v * inverse_or_zero(scale) : Floats{});
    else
      Stored::write(target, min_of(splat(65504.f), max_of(splat(-65504.f), v)));
  }

  static void store_slot(const KvHead& head, int slot, const float* new_key, const float* new_value) {
    Element* const column = keys(head, slot / kPageSlots) + slot % kPageSlots;
    float scales[] = {1, 1};
    if constexpr (kHasScales) {
      key_scale(head, slot)[0] = scales[0] = scale_of(new_key, head.dim);
      key_scale(head, slot)[kPageSlots] = scales[1] = scale_of(new_value, head.dim);
    }
    for (int d = 0; d < head.dim; d += kLanes) {
      Element rounded[kLanes];
      round(new_key + d, head.dim - d, scales[0], rounded);
      for (int lane = 0; lane < kLanes; lane++) column[(d + lane) * kPageSlots] = rounded[lane];
      round(new_value + d, head.dim - d, scales[1], value(head, slot) + d);
    }
  }

  static void move(const KvHead& head, int from, int to) {
    const Element* source = keys(head, from / kPageSlots) + from % kPageSlots;
    Element* target = keys(head, to / kPageSlots) + to % kPageSlots;
    for (int d = 0; d < head.dim; d++) target[d * kPageSlots] = source[d * kPageSlots];
    __builtin_memcpy(value(head, to), value(head, from), head.padded_dim * sizeof(Element));
    if constexpr (kHasScales)
      for (int i = 0; i <= kPageSlots; i += kPageSlots) key_scale(head, to)[i] = key_scale(head, from)[i];
  }
};

// Latent attention's cache, in which one vector is both a slot's key and its value. `dim` is a multiple of kSumLanes.
struct LatentCache : F16 {
  static constexpr bool kHasScales = false, kIsLatent = true;

  FORECHECK_INLINE Element* value(const KvHead& head, int slot) {
    return Cache<F16>::keys(head, slot / kPageSlots) + slot % kPageSlots * head.padded_dim;
  }

  static void store_slot(const KvHead& head, int slot, const float* latent, const float*) {
    for (int d = 0; d < head.dim; d += kLanes) Cache<F16>::round(latent + d, kLanes, 1, value(head, slot) + d);
  }

  static void move(const KvHead& head, int from, int to) {
    __builtin_memcpy(value(head, to), value(head, from), head.padded_dim * sizeof(Element));
  }
};
