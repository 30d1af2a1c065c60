// Matmul for the ternary and 1-bit formats, whose blocks have one f16 scale and no smaller ones. A block's inputs share
// a scale too. The codes are so small that a whole block's products add up within 16 bits, so each sum is widened and
// converted only once.
#pragma once

// Reads a byte with four 2-bit codes, the first in its lowest bits.
FORECHECK_INLINE uint32_t four_bit_pairs(std::byte source) {
  const uint32_t twice = uint32_t(source) | uint32_t(source) << 12;
  return (twice | twice << 6) & 3 * kEachByte;
}

// Reads base-3 digit `place` of each of four bytes. A byte is a fraction of 256, with five digits after the point.
FORECHECK_INLINE uint32_t trits(uint32_t bytes, int place) {
  constexpr uint32_t kPowers[] = {1, 3, 9, 27, 81}, kEven = 0x00ff00ff;
  const auto digits = [&](uint32_t two) { return ((two & kEven) * kPowers[place] & kEven) * 3 & ~kEven; };
  return digits(bytes) >> 8 | digits(bytes >> 8);
}

// Reads four codes from kBytes bytes that hold the first columns in their first digits, the next in their second, etc.
template <int kBytes>
FORECHECK_INLINE uint32_t folded_trits(const std::byte* source, int column) {
  return trits(load<uint32_t>(source + column % kBytes), column / kBytes);
}

// A weight is `scale * (kStep * code - 1)`. A block in the file has kColumns weights, and its scale at kScaleOffset.
struct Q1_0 {
  static constexpr int kBits = 1, kStep = 2, kColumns = 128, kSourceBytes = 18, kScaleOffset = 0;

  static uint32_t codes(const std::byte* source, int column) { return four_bits(source + 2, column); }
};

template <int kBlockColumns>
struct TwoBitCodes {
  static constexpr int kBits = 2, kStep = 1, kColumns = kBlockColumns, kSourceBytes = 2 + kColumns / 4;
  static constexpr int kScaleOffset = 0;

  static uint32_t codes(const std::byte* source, int column) { return four_bit_pairs(source[2 + column / 4]); }
};

using Q2_0 = TwoBitCodes<64>;
using PQ2_0 = TwoBitCodes<128>;

// The other ternary formats are packed as PQ2_0, since base-3 digits would take longer to unpack than to multiply.
struct TQ2_0 {
  static constexpr int kColumns = 256, kSourceBytes = 66, kScaleOffset = 64;

  static uint32_t codes(const std::byte* source, int column) { return bit_pairs(source, column / 32, column % 32); }
};

struct TQ1_0 {
  static constexpr int kColumns = 256, kSourceBytes = 54, kScaleOffset = 52;

  static uint32_t codes(const std::byte* source, int column) {
    if (column < 160) return folded_trits<32>(source, column);
    return column < 240 ? folded_trits<16>(source + 32, column - 160) : folded_trits<4>(source + 48, column - 240);
  }
};

struct PTQ1_0 {
  static constexpr int kColumns = 128, kSourceBytes = 28, kScaleOffset = 26;

  static uint32_t codes(const std::byte* source, int column) {
    if (column < 80) return folded_trits<16>(source, column);
    if (column < 120) return folded_trits<8>(source + 16, column - 80);
    const int last_two = load<uint16_t>(source + 24), place = (column - 120) / 2;
    return trits(last_two, place) | trits(last_two, place + 1) << 16;
  }
};

template <class Type>
struct BlockScaledQuant {
  using Dot = DotLowBit;
  using Runs = RunsFor<Type, kSegmentGroups, 0>;
  static constexpr int kSegments = Type::kColumns / kSegmentColumns, kCodebookSize = 0;
  static constexpr int kTileRows = kQuantTileRows, kUnpackedRows = kUnpackedFourBitRows;
  static constexpr bool kGainsByUnpacking = true;
  static_assert(Type::kColumns / 2 * Type::kStep * kMaxLevel<Type> * kMaxInput<Type> < 1 << 15);

  struct Block {
    HalfScale scales;
    Codes<Type::kBits> segments[kSegments];

    // Takes the columns from `first` on of a block in the format `Stored`.
    template <class Stored>
    bool write(const std::byte* source, int first, int row) {
      FORECHECK_UNROLL
      for (int s = 0; s < kSegments; s++)
        segments[s].write(row, [=](int column) { return Stored::codes(source, first + s * kSegmentColumns + column); });
      return scales.write(source + Stored::kScaleOffset, row);
    }
  };

  static void unpack(const Block& block, int segment, int row, const uint32_t*, float* out) {
    const int lane = row % kLanes, output = row - lane;
    const float scale = block.scales.scale(output, 0, 0)[lane];
    for (int group = 0; group < kSegmentGroups; group++) {
      const uint32_t four = block.segments[segment].read(output, group)[lane];
      for (int i = 0; i < 4; i++) *out++ = scale * (Type::kStep * uint8_t(four >> 8 * i) - 1);
    }
  }

  struct Input {
    typename Runs::Input segments[kSegments];
    float scale;
    int32_t start;  // the sum's initial value, which takes 1 from each weight

    void write(const Segment* values) {
      const float shared = scale = input_scale<Type, kSegments>(values);
      Ints total = {};
      for (int s = 0; s < kSegments; s++) {
        const InputLevels wide(values[s], shared);
        segments[s].write(wide);
        for (Ints levels : wide.vectors) total += levels;
      }
      start = -reduce_sum(total);
    }
  };

  // `accumulate` reads a block either from the matrix, through this view, or unpacked once for many tiles.
  struct PackedView {
    struct Levels {
      const Codes<Type::kBits>& codes;

      Ints levels(int group, int v) const { return Ints(codes.read(v * kLanes, group)); }
    };

    const Block& block;
    const uint32_t* codebook;

    Levels segment(int s) const { return {block.segments[s]}; }
    Floats scale(int v) const { return block.scales.scale(v * kLanes, 0, 0); }
  };

  struct Unpacked {
    typename Runs::Unpacked segments[kSegments];
    Floats scales[kTileVectors];

    void write(const PackedView& source) {
      for (int s = 0; s < kSegments; s++) segments[s].write(source.segment(s));
      for_tile<1>([&](int, int v) { scales[v] = source.scale(v); });
    }

    const typename Runs::Unpacked& segment(int s) const { return segments[s]; }
    Floats scale(int v) const { return scales[v]; }
  };

  template <int kRows, class Source, class Fetch>
  FORECHECK_INLINE void accumulate(const Source& block, const Input* inputs, Floats (&totals)[kRows][kTileVectors],
                                   const Fetch& fetch) {
    typename Dot::PartialSum sums[kRows][kTileVectors] = {};
    _Pragma("GCC unroll 1") for (int s = 0; s < kSegments; s++) {
      fetch();
      Runs::template sum<kRows>(
          block.segment(s), 0, [&](int r) -> auto& { return inputs[r].segments[s]; },
          [&](int r, int v, auto partial) { sums[r][v] += partial; });
    }
    for_tile<kRows>([&](int r, int v) {
      const Ints sum = Dot::add_run(splat(inputs[r].start), sums[r][v] * Type::kStep);
      totals[r][v] = mul_add(to_floats(sum), block.scale(v) * inputs[r].scale, totals[r][v]);
    });
  }
};
