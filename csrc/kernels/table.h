// The kernel source, which each instruction set includes once inside its own namespace.
#pragma once

// clang-format off: each file builds on those above it.
#include "kernels/arithmetic.h"
#include "kernels/segment.h"
#include "kernels/scales.h"
#include "kernels/block_formats.h"
#include "kernels/packing.h"
#include "kernels/inputs.h"
#include "kernels/runs.h"
#include "kernels/winograd.h"
#include "kernels/float_scaled.h"
#include "kernels/integer_scaled.h"
#include "kernels/codebooks.h"
#include "kernels/unquantised.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"
#include "kernels/cache_formats.h"
#include "kernels/attention.h"
#include "kernels/delta_rule.h"
#include "kernels/scan.h"
// clang-format on

// The runtime and Python know the formats from this list alone.
constexpr Format kFormats[] = {
    Matmul<FloatScaled<Q8_0>>::format<kConverted | kRepacked | kDecoded>("q8_0"),
    Matmul<FloatScaled<Q5_0>>::format<kConverted | kRepacked>("q5_0"),
    Matmul<FloatScaled<Q4_0>>::format<kConverted | kRepacked>("q4_0"),
    Matmul<Unquantised<BF16>>::format<kConverted | kDecoded>("bf16"),
    Matmul<Unquantised<F16>>::format<kConverted | kDecoded>("f16"),
    Matmul<Unquantised<F32>>::format<kConverted | kDecoded>("f32"),
    Matmul<FloatScaled<Q4_1>>::format<kRepacked>("q4_1"),
    Matmul<FloatScaled<Q5_1>>::format<kRepacked>("q5_1"),
    Matmul<IntegerScaled<Q4_K>>::format<kRepacked>("q4_k"),
    Matmul<IntegerScaled<Q5_K>>::format<kRepacked>("q5_k"),
    Matmul<IntegerScaled<Q6_K>>::format<kRepacked>("q6_k"),
    Matmul<IntegerScaled<Q3_K>>::format<kRepacked>("q3_k"),
    Matmul<IntegerScaled<Q2_K>>::format<kRepacked>("q2_k"),
    Matmul<FloatScaled<MXFP4>>::format<kRepacked>("mxfp4"),
    Matmul<FloatScaled<IQ4_NL>>::format<kRepacked>("iq4_nl"),
    Matmul<FloatScaled<IQ4_XS>>::format<kRepacked>("iq4_xs"),
    Matmul<FromCodebook<IQ3_S>>::format<kRepacked>("iq3_s"),
    Matmul<FromCodebook<IQ3_XXS>>::format<kRepacked>("iq3_xxs"),
    Matmul<FromCodebook<IQ2_S>>::format<kRepacked>("iq2_s"),
    Matmul<FromCodebook<IQ2_XS>>::format<kRepacked>("iq2_xs"),
    Matmul<FromCodebook<IQ2_XXS>>::format<kRepacked>("iq2_xxs"),
};

extern const Kernels kKernels;
const Kernels kKernels = {
    kName,
    kStripRows,
    kStreams,
    kFormats,
    sizeof kFormats / sizeof(Format),
    {Attention<Cache<F16>>::format("f16"), Attention<Cache<Int8>>::format("int8")},
    add,
    multiply,
    add_product,
    add_scaled,
    affine,
    centre,
    rms_norm,
    activate<gelu_tanh>,
    activate<silu>,
    activate<sigmoid>,
    soft_cap,
    gate<silu>,
    gate<gelu_tanh>,
    clamped_gate,
    rotate,
    hadamard,
    merge_spans,
    delta_steps,
    largest,
    at_least,
    sum_exp,
};
