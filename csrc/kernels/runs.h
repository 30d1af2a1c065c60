// The integer products of a segment's weights and inputs. They are summed in runs: a run is as many groups as a dot
// product can add up before its sum must be widened or scaled.
#pragma once

template <class Type>
using DotFor = std::conditional_t<kLevelBits<Type> == 8, ByteDot, SmallDot>;

// The groups in a run, at most `most`, if `products` of each group go to one 16-bit sum. A sum that starts by taking
// `centre` off each weight may wrap on its way, and still ends in range.
template <class Type>
constexpr int run_groups(int products, int centre, int most) {
  const int largest_weight = greater(centre, kLargestLevel<Type> - centre);
  while (most * products * largest_weight * kLargestInput<Type> >= 1 << 15) most /= 2;
  return most;
}

// Each run gives the sum of (weight - kCentre) * input over kRunGroups groups.
template <class Type, int kRunGroups, int kCentre>
struct DirectRuns {
  using Dot = DotFor<Type>;
  using Partial = typename Dot::Partial;
  static constexpr int kRuns = kGroups / kRunGroups;

  struct Input {
    int8_t levels[kSegmentColumns];
    int32_t starts[kCentre ? kRuns : 0];  // what takes off the centre

    __attribute__((always_inline)) void write(const InputLevels& wide) {
      wide.store(levels);
      FORECHECK_UNROLL
      for (int run = 0; run < (kCentre ? kRuns : 0); run++) {
        // A narrow sum's high half takes the last two columns of each group.
        const int32_t sum = wide.sum<kRunGroups>(
            run, [](Ints x) { return Dot::kIsNarrow ? (lane_numbers() % 4 >= 2 ? x * (1 << 16) : x) : x; });
        starts[run] =
            Dot::kIsNarrow ? pair_of(-kCentre * sum, -kCentre * ((sum - int16_t(sum)) >> 16)) : -kCentre * sum;
      }
    }
  };

  // A segment's levels, unpacked once for many tiles.
  struct Unpacked {
    Ints groups[kGroups][kTileVectors];

    template <class Source>
    void write(const Source& source) {
      for_tile<kGroups>([&](int group, int v) { groups[group][v] = source.levels(group, v); });
    }

    Ints levels(int group, int v) const { return groups[group][v]; }
  };

  // Calls `end(r, v, partial)` with the sum of one run, for each of a tile's rows. Their inputs are `input_of(r)`.
  template <int kRows, class Source, class InputOf, class End>
  FORECHECK_INLINE void sum(const Source& source, int run, const InputOf& input_of, const End& end) {
    // A short run is finished row by row, so that only one row's sums take registers.
    constexpr int kHeld = kRunGroups <= 2 ? kRunGroups : 1;
    const int first = run * kRunGroups;
    Partial partial[kRows][kTileVectors];
    const auto begin = [&](int r) {
      if constexpr (kCentre > 0) return Partial(splat(input_of(r).starts[run]));
      return Partial{};
    };
    FORECHECK_UNROLL
    for (int step = 0; step < kRunGroups; step += kHeld) {
      Ints weights[kHeld][kTileVectors];
      for_tile<kHeld>([&](int i, int v) { weights[i][v] = source.levels(first + step + i, v); });
      for_tile<kRows, 1>([&](int r, int) {
        for_tile<kHeld>([&](int i, int v) {
          const Ints four = splat(load<int32_t>(input_of(r).levels + 4 * (first + step + i)));
          partial[r][v] = Dot::add(step + i ? partial[r][v] : begin(r), weights[i][v], four);
        });
        if (step + kHeld == kRunGroups) for_tile<1>([&](int, int v) { end(r, v, partial[r][v]); });
      });
    }
  }
};
