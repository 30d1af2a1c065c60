// The kernel source, which each instruction set includes once inside its own namespace.
#pragma once

// clang-format off: each file builds on those above it.
#include "kernels/arithmetic.h"
#include "kernels/formats.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"
#include "kernels/attention.h"
// clang-format on

extern const Kernels kKernels;
const Kernels kKernels = {
    kName,
    {
        Matmul<Quantised<Q8Codes>>::kKernels,
        Matmul<Quantised<Q4Codes>>::kKernels,
        Matmul<Unquantised<BF16>>::kKernels,
        Matmul<Unquantised<F16>>::kKernels,
        Matmul<Unquantised<F32>>::kKernels,
    },
    add,
    rms_norm,
    silu_gate,
    rotate,
    store_key_value,
    attend<>,
};
