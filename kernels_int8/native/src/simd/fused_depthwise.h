// A depthwise kernel of three lines, rescaled and narrowed before its sums leave the registers.
#pragma once

namespace int8 {
namespace {

template <class Dot>
void depthwise_to_bytes(const DepthwiseRow& row, const Block& block, const Epilogue& epilogue, Size first,
                        Size count, std::uint8_t* y, Size y_stride) {
    with_constant<kPanelVectors>(block.vectors, [&](auto vectors) {
        constexpr int V = decltype(vectors)::value;
        const std::uint8_t* lines[kFusedLines];
        I8 weights[kFusedLines][V];
        U32 starts[V];
        F32 multipliers[V];
        INT8_UNROLL for (int i = 0; i < kFusedLines; ++i) lines[i] = row.taps.data[i];
        INT8_UNROLL for (int v = 0; v < V; ++v) {
            INT8_UNROLL for (int i = 0; i < kFusedLines; ++i) {
                weights[i][v] = load<I8>(row.panel + (i * V + v) * kBytes);
            }
            starts[v] = load<U32>(row.start + v * kLanes);
            multipliers[v] = load_channels<F32>(epilogue.multiplier, first + v * kLanes);
        }
        const Size step = row.stride * V * kBytes;
        const Narrower narrower(epilogue.target);
        store_steps<V>(block.rows, narrower, count, y, y_stride, [&](Size pixel, int v) {
            U32 sums = starts[v];
            INT8_UNROLL for (int i = 0; i < kFusedLines; ++i) {
                sums = Dot::add(sums, load<U8>(lines[i] + pixel * step + v * kBytes), weights[i][v]);
            }
            return narrower.round<true>(to_float((I32)sums) * multipliers[v]);
        });
    });
}

}  // namespace
}  // namespace int8
