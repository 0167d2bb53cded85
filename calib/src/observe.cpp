// The module _calib_observe: TensorStats.add in one call, for a tensor of ordinary finite values.
// stats.py defines the result, and bins.py the histogram's columns.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace nb = nanobind;

namespace {

using Size = std::int64_t;
template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

// Every x86-64 and ARM64 processor has vectors of this width, and memory is no faster than they are.
typedef float Vector __attribute__((vector_size(16)));
constexpr Size kLanes = 4, kVectors = 2, kStep = kLanes * kVectors;
constexpr Size kRun = 1024;    // values that one float32 lane adds up before a double takes over
constexpr Size kAhead = 1024;  // a page, which the processor does not fetch by itself
constexpr int kSlotShift = 19, kSlots = 1 << 12, kOctave = 16;

struct Tensor {
    const float* values;
    Size outer, channels, inner;
};

struct Moments {
    explicit Moments(Size channels)
        : low(channels, INFINITY), high(channels, -INFINITY), sum(channels), squares(channels) {}
    std::vector<float> low, high;
    std::vector<double> sum, squares;
};

// Running figures for each lane of some vectors.
struct Lanes {
    Vector low[kVectors], high[kVectors], sum[kVectors] = {}, squares[kVectors] = {};

    Lanes() {
        for (Size v = 0; v < kVectors; ++v) low[v] = Vector{} + INFINITY, high[v] = Vector{} - INFINITY;
    }

    void add(const float* from) {
        for (Size v = 0; v < kVectors; ++v) {
            Vector x;
            std::memcpy(&x, from + v * kLanes, sizeof x);
            low[v] = low[v] < x ? low[v] : x;
            high[v] = high[v] > x ? high[v] : x;
            sum[v] += x;
            squares[v] += x * x;
        }
    }
};

void add(Moments& to, Size channel, float low, float high, double sum, double squares) {
    to.low[channel] = std::min(to.low[channel], low);
    to.high[channel] = std::max(to.high[channel], high);
    to.sum[channel] += sum;
    to.squares[channel] += squares;
}

void add_row(Moments& to, Size channel, const float* row, Size count) {
    Lanes lanes;
    Size i = 0;
    for (; i + kStep <= count; i += kStep) {
        __builtin_prefetch(row + i + kAhead);
        lanes.add(row + i);
    }
    float low = INFINITY, high = -INFINITY, sum = 0, squares = 0;
    for (; i < count; ++i) {
        low = std::min(low, row[i]), high = std::max(high, row[i]);
        sum += row[i], squares += row[i] * row[i];
    }
    for (Size v = 0; v < kVectors; ++v) {
        for (Size lane = 0; lane < kLanes; ++lane) {
            low = std::min(low, lanes.low[v][lane]), high = std::max(high, lanes.high[v][lane]);
            sum += lanes.sum[v][lane], squares += lanes.squares[v][lane];
        }
    }
    add(to, channel, low, high, sum, squares);
}

// For [rows, channels], a few rows at a time, so that each is read from memory once and in order.
void add_columns(Moments& to, const float* values, Size rows, Size channels) {
    constexpr Size kRows = 16;
    for (Size first = 0; first < rows; first += kRows) {
        const Size last = std::min(first + kRows, rows);
        Size c = 0;
        for (; c + kStep <= channels; c += kStep) {
            Lanes lanes;
            for (Size row = first; row < last; ++row) lanes.add(values + row * channels + c);
            for (Size v = 0; v < kVectors; ++v) {
                for (Size lane = 0; lane < kLanes; ++lane) {
                    add(to, c + v * kLanes + lane, lanes.low[v][lane], lanes.high[v][lane],
                        lanes.sum[v][lane], lanes.squares[v][lane]);
                }
            }
        }
        for (; c < channels; ++c) {
            for (Size row = first; row < last; ++row) {
                const float x = values[row * channels + c];
                add(to, c, x, x, x, x * x);
            }
        }
    }
}

Moments moments_of(const Tensor& tensor) {
    Moments moments(tensor.channels);
    if (tensor.inner == 1) {
        add_columns(moments, tensor.values, tensor.outer, tensor.channels);
        return moments;
    }
    const float* row = tensor.values;
    for (Size outer = 0; outer < tensor.outer; ++outer) {
        for (Size c = 0; c < tensor.channels; ++c, row += tensor.inner) {
            for (Size i = 0; i < tensor.inner; i += kRun * kStep) {
                add_row(moments, c, row + i, std::min(kRun * kStep, tensor.inner - i));
            }
        }
    }
    return moments;
}

std::uint32_t bits_of(float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

int top_of(float low, float high) { return bits_of(std::fabs(std::max({-low, high, 0.0f}))) >> 23; }

struct Bins {
    const std::int32_t* column_at_depth;  // [2 * kSlots]: for positive values, and then for negative ones
    const std::int32_t* starts;           // [count]
    Size count;

    Size zeros() const { return 2 * count; }
    Size columns() const { return zeros() + 1; }
};

template <class Count>
void raise_top(Count* row, int octaves, const Bins& bins) {
    for (Count* side : {row, row + bins.count}) {
        for (Size bin = bins.count - 2; bin >= 0; --bin) {  // a count only ever moves to a later bin
            const Count count = side[bin];
            side[bin] = 0;
            side[bins.column_at_depth[std::min(bins.starts[bin] + octaves * kOctave, kSlots - 1)]] += count;
        }
    }
}

template <class Count>
void tally(const Tensor& tensor, const std::vector<Size>& offsets, Size weight,
           const std::vector<int>& before, const std::vector<int>& tops, const Bins& bins, void* counts) {
    for (Size c = 0; c < tensor.channels; ++c) {
        Count* row = static_cast<Count*>(counts) + c * bins.columns();
        if (tops[c] > before[c]) raise_top(row, tops[c] - before[c], bins);
        const float* values = tensor.values + c * tensor.inner;
        const std::uint32_t deepest = tops[c] * kOctave + kOctave - 1, zeros = bins.zeros();
        for (const Size offset : offsets) {
            const std::uint32_t bits = bits_of(values[offset]);
            const std::uint32_t column =
                bins.column_at_depth[(deepest - (bits >> kSlotShift)) % (2 * kSlots)];
            row[std::max(column, zeros * (bits << 1 == 0))] += weight;
        }
    }
}

// False, with nothing changed, if a value is not finite or the peak is not zero or between the given limits.
bool observe(Array<const float, 3> values, Size start, Size stride, float least_peak, float greatest_peak,
             Array<const std::int32_t, 1> column_at_depth, Array<const std::int32_t, 1> starts,
             Array<float, 2> extremes, Array<double, 2> sums,
             nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu> counts) {
    const Tensor tensor{values.data(), Size(values.shape(0)), Size(values.shape(1)), Size(values.shape(2))};
    const Bins bins{column_at_depth.data(), starts.data(), Size(starts.size()) - 1};
    const Size channels = tensor.channels, positions = tensor.outer * tensor.inner, item = counts.itemsize();
    if (start < 0 || stride < 1 || column_at_depth.size() != 2 * kSlots ||
        Size(extremes.size()) != 2 * channels || Size(sums.size()) != 3 * channels ||
        Size(counts.size()) != channels * bins.columns() || item < 2) {
        throw nb::value_error("the statistics do not match the tensor");
    }
    const nb::gil_scoped_release released;
    const Moments moments = moments_of(tensor);
    float peak = 0;
    for (Size c = 0; c < channels; ++c) {
        if (!std::isfinite(moments.sum[c])) return false;
        peak = std::max({peak, -moments.low[c], moments.high[c]});
    }
    if (peak != 0 && !(least_peak < peak && peak < greatest_peak)) return false;

    float *low = extremes.data(), *high = low + channels;
    std::vector<int> before(channels), tops(channels);
    for (Size c = 0; c < channels; ++c) {
        before[c] = top_of(low[c], high[c]);
        low[c] = std::min(low[c], moments.low[c]), high[c] = std::max(high[c], moments.high[c]);
        tops[c] = top_of(low[c], high[c]);
        sums.data()[c] += positions;
        sums.data()[channels + c] += moments.sum[c];
        sums.data()[2 * channels + c] += moments.squares[c];
    }
    std::vector<Size> offsets;
    for (Size at = start; at < positions; at += stride) {
        offsets.push_back(at / tensor.inner * channels * tensor.inner + at % tensor.inner);
    }
    const auto count = item == 2   ? tally<std::uint16_t>
                       : item == 4 ? tally<std::uint32_t>
                                   : tally<std::uint64_t>;
    count(tensor, offsets, stride, before, tops, bins, counts.data());
    return true;
}

}  // namespace

NB_MODULE(_calib_observe, module) { module.def("observe", observe); }
