// The kernel source, which each instruction set includes once inside its own namespace.
#pragma once

// clang-format off: each file builds on those above it.
#include "kernels/arithmetic.h"
#include "kernels/segment.h"
#include "kernels/scales.h"
#include "kernels/block_formats.h"
#include "kernels/inputs.h"
#include "kernels/quantised.h"
#include "kernels/unquantised.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"
#include "kernels/attention.h"
#include "kernels/scan.h"
// clang-format on

extern const Kernels kKernels;
const Kernels kKernels = {
    kName,
    kStripRows,
    kStreams,
    {
        Matmul<Unquantised<BF16>>::kernels<Filling::converted>(),
        Matmul<Unquantised<F16>>::kernels<Filling::converted>(),
        Matmul<Unquantised<F32>>::kernels<Filling::converted>(),
        Matmul<Quantised<Q8_0>>::kernels<Filling::either>(),
        Matmul<Quantised<Q4_0>>::kernels<Filling::either>(),
        Matmul<Quantised<Q4_1>>::kernels<Filling::repacked>(),
        Matmul<Quantised<Q5_0>>::kernels<Filling::either>(),
        Matmul<Quantised<Q5_1>>::kernels<Filling::repacked>(),
        Matmul<Quantised<Q4_K>>::kernels<Filling::repacked>(),
        Matmul<Quantised<Q5_K>>::kernels<Filling::repacked>(),
        Matmul<Quantised<Q6_K>>::kernels<Filling::repacked>(),
    },
    add,
    affine,
    centre,
    rms_norm,
    gelu,
    gate<silu>,
    gate<gelu_tanh>,
    rotate,
    store_key_value,
    attend<>,
    largest,
    at_least,
    sum_exp,
};
