// Matmul for float weights. A vector holds one column of consecutive outputs.
#pragma once

template <class Type>
struct Unquantised {
  using Element = typename Type::Element;
  static constexpr int kTileRows = kFloatTileRows, kSegments = 1, kSourceBytes = kSegmentColumns * sizeof(Element);
  static constexpr int kCodebookSize = 0, kUnpackedRows = 0;
  static constexpr bool kGainsByUnpacking = false;

  struct Block {
    Element values[kSegmentColumns][kStripRows];
  };

  struct Input {
    float values[kSegmentColumns];

    void write(const Segment* segment) { store(values, *segment); }
  };

  static Segment decode(const std::byte* row, int columns, int index) {
    return read_segment<Type>(row, columns, index);
  }

  static bool pack(const Segment& segment, Block& block, int row) {
    Element values[kSegmentColumns];
    Segment stored;
    for (int v = 0; v < kSegmentVectors; v++) {
      Type::write(values + v * kLanes, segment.vectors[v]);
      stored.vectors[v] = Type::read(values + v * kLanes);
    }
    for (int c = 0; c < kSegmentColumns; c++) block.values[c][row] = values[c];
    return stored.nan_check() == 0;
  }

  static void unpack(const Block& block, int, int row, const uint32_t*, float* out) {
    Element values[kSegmentColumns];
    for (int c = 0; c < kSegmentColumns; c++) values[c] = block.values[c][row];
    for (int c = 0; c < kSegmentColumns; c += kLanes) store(out + c, Type::read(values + c));
  }

  struct PackedView {
    const Block& block;
    const uint32_t* codebook;
  };

  template <int kRows, class Fetch>
  FORECHECK_INLINE void accumulate(const PackedView& source, const Input* inputs, Floats (&totals)[kRows][kTileVectors],
                                   const Fetch& fetch) {
    fetch();
    _Pragma("GCC unroll 4") for (int c = 0; c < kSegmentColumns; c++) {
      Floats weights[kTileVectors];
      for_tile<1>([&](int, int v) { weights[v] = Type::read(&source.block.values[c][v * kLanes]); });
      for_tile<kRows>(
          [&](int r, int v) { totals[r][v] = mul_add(weights[v], splat(inputs[r].values[c]), totals[r][v]); });
    }
  }
};
