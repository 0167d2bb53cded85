// What an instruction set provides: single-threaded loops over memory that has been checked.
//
// The files under isa/ are compiled with their own -m flags, so this header holds no inline code that
// the linker could take from one of them and run on a CPU that lacks those instructions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace int8 {

using Size = std::int64_t;

constexpr int kQuad = 4;          // bytes multiplied and summed into one 32-bit lane
constexpr int kMaxLanes = 16;     // 32-bit lanes in the widest vector
constexpr int kBlockVectors = 4;  // vectors of accumulators that narrow into one vector of bytes
constexpr int kMaxPanel = kMaxLanes * kBlockVectors;

template <class T>
struct Span {
    T* data;
    Size size;
};

// The order of these enumerations is mirrored in engine.py.
enum class Ties { even, away, up };
enum class Output { int32, float32, bytes_by_float, bytes_by_fixed_point, float32_fused, bytes_by_double };
enum class Formula { fma_add, shift_add, q31_add, centred_mul, float_add, float_mul };
enum class Operation { add, multiply, divide, maximum, minimum };

// An 8-bit tensor is handled as the bytes `stored ^ flip`, which makes int8 unsigned.
struct Encoding {
    int flip;        // 0x80 for int8, else 0
    int zero_point;  // after the flip
};

struct Target {
    bool is_signed;
    int zero_point, low, high;
    Ties ties;
    bool offset_first;
};

struct FixedPoint {
    Span<const std::int32_t> multiplier, exponent;
    bool rounds_twice;
    bool shifts_left;  // whether any channel needs a left shift before the multiply
};

// Each span is empty, or holds one value, or one per output channel.
struct Epilogue {
    Output output;
    int item;  // bytes of an output value
    Span<const std::int32_t> bias;
    Span<const float> multiplier, float_bias;
    Span<const double> precise_multiplier;
    FixedPoint fixed;
    Target target;
};

struct Quantizer {
    float factor;
    bool divide;
    Target target;
};

// Add or Mul. A formula reads only its own fields.
struct Binary {
    Formula formula;
    Encoding a, b;
    float factor_a, factor_b, constant;
    std::int32_t multiplier_a, multiplier_b, shift;
    FixedPoint rescale_a, rescale_b;
    Epilogue epilogue;
    Quantizer quantizer;
};

// Accumulators between a multiplication and its epilogue: [rows][vectors], 3 vectors being stored as 4.
struct Block {
    std::int32_t* sums;
    Size rows;
    int vectors;
};

// Row r of the left matrix is the bytes rows[r] + runs[i] + (0 .. run_length), for each run i in turn.
struct Product {
    const std::uint8_t* const* rows;
    Span<const Size> runs;
    Size run_length;              // a multiple of kQuad
    const std::int8_t* panel;     // [quads][vectors][lanes][kQuad]
    const std::int32_t* start;    // [vectors][lanes]: initial accumulators, the same for every row
    const std::int8_t* upcoming;  // the panel to fetch into cache meanwhile, or null
};

// A line of pixels with its padding, to be laid out for the depthwise kernel.
struct Line {
    const std::uint8_t* pixels;
    Size pixel_stride, before, count, after, dilation;
    Encoding encoding;
};

struct DepthwiseRow {
    Span<const std::uint8_t* const> taps;  // the lanes that the first output pixel reads
    Size stride;                           // in pixels
    const std::int8_t* panel;              // [taps][vectors][lanes][lane_taps]
    const std::int32_t* start;
};

struct Axis {
    Size input, kernel, stride, dilation, before, after, output;
};

struct PoolRow {
    Span<const std::uint8_t* const> lines;  // the input lines under the window, padding left out
    Axis axis;
    Size channels, y_stride;
    int flip;
    std::uint8_t* spare;  // room for one input line and kMaxPanel bytes more
};

// Some rows times one panel of columns, both as bit planes. For the weighted count D of bits that differ,
// y = (row term + column term - factor * D) / 2.
struct BitProduct {
    const std::uint8_t* rows;     // [rows][planes][plane_bytes]
    const std::uint8_t* columns;  // [vectors][weight_planes][plane_bytes / kQuad][lanes][kQuad]
    Size row_count, column_count, plane_bytes;
    int planes, weight_planes;
    std::uint32_t factor;
    const std::uint32_t *row_terms, *column_terms;
    std::int32_t* y;
    Size y_stride;
};

struct BitKernels {
    int bits_per_byte;  // of a plane
    void (*pack)(const std::uint8_t* x, int bit, Size bytes, std::uint8_t* plane);
    void (*multiply)(const BitProduct&);
};

// [rows][channels + kMaxPanel] of int32 or float. A row's end repeats it from its start, so that a vector can
// be loaded at any channel.
struct ChannelTable {
    const std::int32_t* values;
    Size rows, channels;
};

// (How many of a channel's thresholds are <= x ^ flip) << shift.
struct Thresholds {
    bool are_floats;
    int shift;
    ChannelTable table;
    const std::int32_t* flips;  // one more row
};

// Integers to float, and then each row's Operation with that row's operands.
struct Scaling {
    bool reads_bytes;
    ChannelTable table;
    const std::int32_t* operations;
};

using Multiply = void (*)(const Product&, const Block&);

// `depthwise` and then `finish`, with the block's sums unused. For kFusedLines taps, and bytes by float with
// ties to even and the offset after rounding.
constexpr int kFusedLines = 3;
using FusedDepthwise = void (*)(const DepthwiseRow&, const Block&, const Epilogue&, Size first, Size count,
                                std::uint8_t* y, Size y_stride);

// See winograd.cpp. A tile has kPoints values for each channel.
constexpr Size kPoints = 16;
struct WinogradKernels {
    // From 4 lines of pixels to int16 [tiles][kPoints][channels]. Tiles start 2 pixels apart.
    void (*spread)(const std::uint8_t* x, Size line, Size channels, Size tiles, std::uint8_t* y,
                   Size y_stride);
    Multiply multiply;  // of pairs of int16
    // From kPoints blocks of products, `apart` values apart, to two lines of sums.
    void (*collect)(const Block& products, Size apart, const std::int32_t* start, std::int32_t* upper,
                    std::int32_t* lower);
};

struct Backend {
    const char* name;
    int lanes, panel_vectors;
    int exact_offset;       // `exact` and `depthwise` subtract this from every activation
    bool pairs_are_faster;  // prefer `saturating_pairs` to `exact` for weights that cannot saturate
    Multiply exact, saturating_pairs, count_saturated;
    int lane_taps;  // pixels in a lane of the depthwise kernel: kQuad bytes, or 2 words of 16 bits
    void (*interleave)(const Line&, int vectors, std::uint8_t* quads);
    void (*depthwise)(const DepthwiseRow&, const Block&);
    FusedDepthwise depthwise_to_bytes;  // null where the weights would not fit the registers
    // Corrects for the weights' zero points: sums[r][c] -= row_sums[r * lanes] * zero_points[c].
    void (*subtract_outer)(const Block&, const std::int32_t* row_sums, const std::int32_t* zero_points);
    // Writes output channels [first, first + count) of each row. The bias is already in the sums.
    void (*finish)(const Block&, const Epilogue&, Size first, Size count, void* y, Size y_stride);
    void (*quantize)(const float* x, std::uint8_t* y, Size count, const Quantizer&);
    void (*dequantize)(const std::uint8_t* x, float* y, Size count, Encoding, float scale);
    void (*binary)(const std::uint8_t* a, const std::uint8_t* b, std::uint8_t* y, Size count, const Binary&);
    void (*lookup)(const std::uint8_t* x, std::uint8_t* y, Size count, const std::uint8_t* table);
    void (*copy_flipped)(const std::uint8_t* x, std::uint8_t* y, Size count, int flip);
    void (*max_pool)(const PoolRow&, std::uint8_t* y);
    void (*sum_rows)(const std::uint8_t* x, Size rows, Size columns, int flip, std::int32_t* y);
    // Columns [first, last) of x become rows of y. An item has 1 or 4 bytes.
    void (*transpose)(const void* x, void* y, Size rows, Size columns, Size first, Size last, int item);
    // The fastest dot product on registers alone, to measure the CPU's peak. Returns its multiply-adds.
    Size (*peak)(Size steps);
    // These two compute values [first, last) of a flat channels-last tensor.
    void (*threshold)(const Thresholds&, const void* x, std::uint8_t* y, Size first, Size last);
    void (*scale)(const Scaling&, const void* x, void* y, Size first, Size last);
    const BitKernels* bits;
    const BitKernels* vpopcnt_bits;  // null, or faster ones for a CPU that also has AVX-512 VPOPCNTDQ
    const WinogradKernels*
        winograd;  // null where the direct convolution is as fast, or was not timed beside it
};

extern const Backend kAvx2, kAvx512, kAvx512Vnni, kNeon, kNeonDot;
const Backend& avx_vnni_backend();  // to be called only on a CPU that has it

// The backends that this CPU can run, fastest first.
Span<const Backend* const> host_backends();

// The fastest of the backend's binary kernels that this CPU can run.
const BitKernels& bit_kernels(const Backend&);

}  // namespace int8
