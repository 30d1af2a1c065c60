// Matmul for the K-quants, whose scales and minima are small integers times a super-block's f16 scale. The block's 256
// inputs share one scale, as in GGUF's Q8_K. So the small scales are applied as integers, and only one sum for each
// block is converted to a float. That sum is exact, so kernel paths agree however they divide it into runs.
#pragma once

template <class Type>
struct KQuant : Packing<Type, CodedBlock<Type>> {
  using Base = Packing<Type, CodedBlock<Type>>;
  using Scales = typename Type::Scales;
  using Dot = DotLowBit;
  using Base::kPartGroups, Base::kSegments;
  static constexpr int kParts = Scales::kParts, kPairs = kSegments * kParts / 2;

  static constexpr int run_groups_around(int centre) {
    return run_groups<Type>(Dot::kScaledProducts, centre, kPartGroups);
  }

  // Centring codes that lack a zero point doubles a run's length but needs a correction, which pays with 32-bit sums.
  static constexpr int kMiddle = 1 << (Type::kBits - 1);
  static constexpr bool kRecentres = Scales::kHasMinimum && !Dot::kSumsIn16Bits &&
                                     run_groups_around(kMiddle) > run_groups_around(0);
  static constexpr int kCentre = kRecentres ? kMiddle : Type::kZeroPoint, kRunGroups = run_groups_around(kCentre);
  using Runs = RunsFor<Type, kRunGroups, kCentre>;

  struct Input {
    typename Runs::Input segments[kSegments];
    float scale;
    int16_t sums[Scales::kHasMinimum ? kPairs : 0][2];  // each part's levels, summed, for its minimum

    void write(const Segment* values) {
      const float shared = scale = input_scale<Type, kSegments>(values);
      for (int s = 0; s < kSegments; s++) {
        const InputLevels wide(values[s], shared);
        segments[s].write(wide);
        FORECHECK_UNROLL
        for (int part = 0; part < (Scales::kHasMinimum ? kParts : 0); part++) {
          const int index = s * kParts + part;
          sums[pair_index(index)][half_of_pair(index)] = int16_t(wide.sum<kPartGroups>(part));
        }
      }
    }
  };

  // A block's scales, in the forms that the instructions take.
  struct Factors {
    Ints sub_scales[2 * kPairs][kTileVectors];
    Ints minima[Scales::kHasMinimum ? kPairs : 0][kTileVectors];
    Ints corrections[kRecentres ? kPairs : 0][kTileVectors];  // kCentre times each small scale
    Floats super_scales[1 + Scales::kHasMinimum][kTileVectors];

    __attribute__((always_inline)) void write(const Scales& scales) {
      for_tile<2 * kPairs>([&](int index, int v) {
        sub_scales[index][v] = Dot::multiplier(scales.scale_pair(v * kLanes, pair_index(index)), half_of_pair(index));
      });
      for_tile<kPairs>([&](int pair, int v) {
        if constexpr (Scales::kHasMinimum) minima[pair][v] = scales.minimum_pair(v * kLanes, pair);
        if constexpr (kRecentres) corrections[pair][v] = scales.scale_pair(v * kLanes, pair) * kCentre;
      });
      for_tile<1>([&](int, int v) {
        super_scales[0][v] = scales.super_scale(v * kLanes);
        if constexpr (Scales::kHasMinimum) super_scales[1][v] = scales.super_minimum(v * kLanes);
      });
    }
  };

  // `accumulate` reads a block either from the matrix, through this view, or unpacked once for many tiles.
  struct PackedView {
    const CodedBlock<Type>& block;
    Factors factors;

    PackedView(const CodedBlock<Type>& packed, const uint32_t*) : block(packed) { factors.write(block.scales); }
    typename Base::PackedLevels segment(int s) const { return {block.segments[s]}; }
  };

  struct Unpacked {
    typename Runs::Unpacked segments[kSegments];
    Factors factors;

    void write(const PackedView& source) {
      factors.write(source.block.scales);
      for (int s = 0; s < kSegments; s++) segments[s].write(source.segment(s));
    }

    const typename Runs::Unpacked& segment(int s) const { return segments[s]; }
  };

  // Adds each part's factor, from `pairs`, times the sum of that part's inputs.
  template <int kCount>
  FORECHECK_INLINE Ints add_times_sums(Ints total, const Ints (&pairs)[kCount][kTileVectors], int v,
                                       const Input& input) {
    FORECHECK_UNROLL
    for (int pair = 0; pair < kCount; pair++)
      total = add_pair_products(total, pairs[pair][v], splat(load<int32_t>(input.sums[pair])));
    return total;
  }

  template <int kRows, class Source, class Fetch>
  FORECHECK_INLINE void accumulate(const Source& block, const Input* inputs, Floats (&totals)[kRows][kTileVectors],
                                   const Fetch& fetch) {
    const Factors& factors = block.factors;
    Ints sums[kRows][kTileVectors] = {};
    for (int s = 0; s < kSegments; s++) {
      fetch();
      FORECHECK_UNROLL
      for (int run = 0; run < Runs::kRuns; run++) {
        const Ints* const sub_scales = factors.sub_scales[s * kParts + run * kRunGroups / kPartGroups];
        Runs::template sum<kRows>(
            block.segment(s), run, [&](int r) -> auto& { return inputs[r].segments[s]; },
            [&](int r, int v, auto partial) { sums[r][v] = Dot::add_scaled(sums[r][v], partial, sub_scales[v]); });
      }
    }
    for_tile<kRows>([&](int r, int v) {
      if constexpr (kRecentres) sums[r][v] = add_times_sums(sums[r][v], factors.corrections, v, inputs[r]);
      Floats sum = to_floats(sums[r][v]) * factors.super_scales[0][v];
      if constexpr (Scales::kHasMinimum)
        sum = mul_add(to_floats(add_times_sums(Ints{}, factors.minima, v, inputs[r])), factors.super_scales[1][v], sum);
      totals[r][v] = mul_add(sum, splat(inputs[r].scale), totals[r][v]);
    });
  }
};
