// Products with a block format, where each segment of inputs has a scale of its own, as in GGUF's Q8_0. The sum of each
// part of a segment is converted to a float, and then scaled.
#pragma once

template <class Type, class StripBlock = CodedBlock<Type>>
struct FloatScaled : Packing<Type, StripBlock> {
  using Base = Packing<Type, StripBlock>;
  using Scales = typename Type::Scales;
  using Dot = DotFor<Type>;
  using Base::kPartGroups, Base::kSegments;
  static constexpr int kParts = Scales::kParts;
  static constexpr int kRunGroups =
      Dot::kByQuads ? 2 : run_groups<Type>(Dot::kIsNarrow ? 2 : 0, Type::kZero, kPartGroups);
  using Runs = RunsFor<Type, kRunGroups, Dot::kByQuads ? 0 : Type::kZero>;

  struct PlainInput : Runs::Input {
    float scale;
    float sums[Scales::kHasMinimum ? kParts : 0];  // what the minimum multiplies

    void write(const Segment& segment) {
      const InputLevels wide(segment, scale = input_scale<Type, 1>(&segment));
      Runs::Input::write(wide);
      if constexpr (Scales::kHasMinimum)
        for (int part = 0; part < kParts; part++) sums[part] = scale * wide.sum<kPartGroups>(part);
    }
  };

  struct Input {
    std::conditional_t<Dot::kByQuads, QuadInput<Type>, PlainInput> segments[kSegments];

    void write(const Segment* values) {
      for (int s = 0; s < kSegments; s++) segments[s].write(values[s]);
    }
  };

  struct PackedSegment {
    typename Base::PackedLevels weights;
    const Scales& scales;
    int segment;

    Floats scale(int part, int v) const { return scales.scale(v * kLanes, segment, part); }
    Floats minimum(int part, int v) const { return scales.minimum(v * kLanes, segment, part); }
  };

  struct UnpackedSegment {
    typename Runs::Unpacked weights;
    Floats factors[(1 + Scales::kHasMinimum) * kParts][kTileVectors];

    void write(const PackedSegment& source) {
      weights.write(source.weights);
      for_tile<kParts>([&](int part, int v) {
        factors[part][v] = source.scale(part, v);
        if constexpr (Scales::kHasMinimum) factors[kParts + part][v] = source.minimum(part, v);
      });
    }

    Floats scale(int part, int v) const { return factors[part][v]; }
    Floats minimum(int part, int v) const { return factors[kParts + part][v]; }
  };

  // A block as a product reads it: straight from the matrix, or unpacked once for many tiles.
  struct InMatrix {
    const StripBlock& block;
    const uint32_t* codebook;

    template <class Use>
    __attribute__((always_inline)) void with_segment(int s, const Use& use) const {
      use(PackedSegment{{block.codes(s, codebook)}, block.scales, s});
    }
  };

  struct Unpacked {
    UnpackedSegment segments[kSegments];

    void write(const InMatrix& source) {
      FORECHECK_UNROLL
      for (int s = 0; s < kSegments; s++) source.with_segment(s, [&](const auto& each) { segments[s].write(each); });
    }

    template <class Use>
    __attribute__((always_inline)) void with_segment(int s, const Use& use) const {
      use(segments[s]);
    }
  };

  template <int kRows, class Source, class InputOf>
  FORECHECK_INLINE void add_part(const Source& segment, int part, const InputOf& input_of,
                                 Floats (&totals)[kRows][kTileVectors]) {
    constexpr int kPartRuns = kPartGroups / kRunGroups;
    Ints sums[kRows][kTileVectors] = {};
    if constexpr (Dot::kByQuads) for_tile<kRows>([&](int r, int v) { sums[r][v] = splat(input_of(r).start); });
    FORECHECK_UNROLL
    for (int run = part * kPartRuns; run < (part + 1) * kPartRuns; run++)
      Runs::template sum<kRows>(segment.weights, run, input_of, [&](int r, int v, auto partial) {
        if constexpr (Dot::kByQuads)
          sums[r][v] = Dot::add_scaled(sums[r][v], partial, splat(input_of(r).multiples[run]));
        else
          sums[r][v] = Dot::add_run(sums[r][v], partial);
      });
    Floats scales[kTileVectors], minima[kTileVectors];
    for_tile<1>([&](int, int v) {
      scales[v] = segment.scale(part, v);
      if constexpr (Scales::kHasMinimum) minima[v] = segment.minimum(part, v);
    });
    for_tile<kRows>([&](int r, int v) {
      totals[r][v] = fused(to_floats(sums[r][v]), scales[v] * input_of(r).scale, totals[r][v]);
      if constexpr (Scales::kHasMinimum) totals[r][v] = fused(minima[v], splat(input_of(r).sums[part]), totals[r][v]);
    });
  }

  template <int kRows, class Source, class Fetch>
  FORECHECK_INLINE void accumulate(const Source& block, const Input* inputs, Floats (&totals)[kRows][kTileVectors],
                                   const Fetch& fetch) {
    for (int s = 0; s < kSegments; s++) {
      fetch();
      block.with_segment(s, [&](const auto& segment) {
        FORECHECK_UNROLL
        for (int part = 0; part < kParts; part++)
          add_part(segment, part, [&](int r) -> auto& { return inputs[r].segments[s]; }, totals);
      });
    }
  }
};
