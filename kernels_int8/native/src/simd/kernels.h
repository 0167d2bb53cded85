// Builds a Backend from the primitives that the including file has defined:
//
//   kPanelVectors        vectors of output channels that a tile covers
//   widen                kLanes bytes, zero-extended
//   round_to_even        NaN gives a value below the 16-bit range; beyond that range only the sign matters
//   narrow_saturating    four vectors plus an offset, clamped to int8, in order
//   high_product         (a * m + (round ? 2**30 : 0)) >> 31, for m >= 0
//   fused_multiply_add
//   Table                a 256-entry lookup of kBytes bytes
//   SaturatingDot, CountingDot, and the exact dot product given here, each with its tile's kRows
//   BitCounter           a popcount, as bits.h describes
#pragma once

#include "products.h"
#include "epilogue.h"
#include "fused_depthwise.h"
#include "elementwise.h"
#include "movement.h"
#include "bits.h"
#include "channels.h"

namespace int8 {
namespace {

// `TapDot` is for depthwise layers, and takes `Taps` values in a lane.
template <class ExactDot, class TapDot = ExactDot, int Taps = kQuad>
constexpr Backend make_backend(const char* name, int exact_offset, bool pairs_are_faster,
                               const BitKernels* vpopcnt_bits = nullptr,
                               const WinogradKernels* winograd = nullptr) {
    FusedDepthwise fused = nullptr;
    if constexpr (Taps == kQuad) fused = depthwise_to_bytes<TapDot>;
    // clang-format off
    return {name, kLanes, kPanelVectors, exact_offset, pairs_are_faster,
            multiply<ExactDot>, multiply<SaturatingDot>, multiply<CountingDot>,
            Taps, interleave<Taps>, depthwise<TapDot, Taps>, fused, subtract_outer, finish,
            quantize, dequantize, binary, lookup, copy_flipped, max_pool, sum_rows, transpose,
            pairs_are_faster ? peak<SaturatingDot> : peak<ExactDot>,
            threshold, scale, &kBitKernels<BitCounter>, vpopcnt_bits, winograd};
    // clang-format on
}

}  // namespace
}  // namespace int8
