// Winograd's inner product (1968), which trades a multiplication for two additions:
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
// The last two terms are computed once for a weight and once for an input. The sums are integers, so no bit changes.
// Of every four groups it pairs the first two, which leaves the pipes that add about as busy as those that multiply.
#pragma once

template <class Type, class StripBlock>
struct Winograd : Quantised<Type, StripBlock> {
  using Base = Quantised<Type, StripBlock>;
  using Dot = typename Base::Dot;
  static constexpr int kParts = Type::Scales::kParts, kPartGroups = Base::kPartGroups;
  // Added to w0 and w1, so that the first factor fits an unsigned byte, and the second a signed one.
  static constexpr int kFirstOffset = kLargestInput<Type>, kSecondOffset = kLargestInput<Type> - 128;

  FORECHECK_INLINE Ints add_bytes(Ints a, Ints b) { return Ints(Bytes(a) + Bytes(b)); }

  struct Input : PlainInput<Type> {
    int32_t paired_starts[kParts];  // what cancels x0 x1, the offsets and the codes' zero
  };

  static void prepare(const Segment& segment, Input& input) {
    Ints wide[kSegmentVectors];  // Each is four groups.
    input.write(segment, wide);
    for (int part = 0; part < kParts; part++) {
      const int32_t excess = Input::sum_part(part, [&](int v) {
        const auto pair = [](Ints x0, Ints x1) { return (x1 + kFirstOffset) * x0 + kSecondOffset * x1; };
        return lane_numbers() < 4 ? combine_across<4 % kLanes>(wide[v], pair) : Ints{};
      });
      input.paired_starts[part] = (Type::kZero ? input.starts[part] : 0) - excess;
    }
  }

  struct Unpacked : Base::Unpacked {
    Ints starts[kParts][kTileVectors];  // what cancels w0 w1

    void write(const typename Base::InBlock& source) {
      Base::Unpacked::write(source);
      for_tile<kParts>([&](int part, int v) {
        Ints excess = {};
        FORECHECK_UNROLL
        for (int group = part * kPartGroups; group < (part + 1) * kPartGroups; group += 4) {
          Ints &first = this->groups[group][v], &second = this->groups[group + 1][v];
          first = add_bytes(first, splat(int32_t(kEachByte * kFirstOffset)));
          second = add_bytes(second, splat(int32_t(kEachByte * uint8_t(kSecondOffset))));
          excess = Dot::add(excess, first, second);
        }
        starts[part][v] = -excess;
      });
    }
  };

  template <int kRows>
  FORECHECK_INLINE void accumulate(const typename Base::InBlock& source, const Input* inputs,
                                   Floats (&totals)[kRows][kTileVectors]) {
    Base::accumulate(source, inputs, totals);
  }

  template <int kRows>
  FORECHECK_INLINE void accumulate(const Unpacked& source, const Input* inputs, Floats (&totals)[kRows][kTileVectors]) {
    FORECHECK_UNROLL
    for (int part = 0; part < kParts; part++) {
      Ints sums[kRows][kTileVectors];
      for_tile<kRows>([&](int r, int v) { sums[r][v] = source.starts[part][v] + inputs[r].paired_starts[part]; });
      FORECHECK_UNROLL
      for (int group = part * kPartGroups; group < (part + 1) * kPartGroups; group += 2) {
        Ints w[2][kTileVectors];
        for_tile<2>([&](int i, int v) { w[i][v] = source.levels(group + i, v); });
        for_tile<kRows>([&](int r, int v) {
          const Ints x0 = splat(load<int32_t>(inputs[r].levels + 4 * group));
          const Ints x1 = splat(load<int32_t>(inputs[r].levels + 4 * group + 4));
          sums[r][v] = group % 4 == 0 ? Dot::add(sums[r][v], add_bytes(w[0][v], x1), add_bytes(w[1][v], x0))
                                      : Dot::add(Dot::add(sums[r][v], w[0][v], x0), w[1][v], x1);
        });
      }
      Base::add_part(source, part, inputs, sums, totals);
    }
  }
};

// The product that this path has for a block format.
template <class Type, class StripBlock = CodedBlock<Type>>
using Blocks =
    std::conditional_t<kUsesWinograd && kLeavesRoom<Type>, Winograd<Type, StripBlock>, Quantised<Type, StripBlock>>;
