// Rescaling, rounding and narrowing, as in definitions/rescaling.py and definitions/rounding.py.
#pragma once

namespace int8 {
namespace {

// Channels [first, first + kLanes) of a parameter that has one value or one per channel; zero past its end.
template <class Vector, class T>
INT8_INLINE Vector load_channels(Span<const T> values, Size first) {
    if (values.size == 1) return splat<Vector>(values.data[0]);
    if (first + kLanes <= values.size) return load<Vector>(values.data + first);
    if (first >= values.size) return Vector{};
    return (Vector)load_part(values.data + first, (values.size - first) * sizeof(T));
}

// Rounds rescaled floats to int32 ("steps" of the output scale), then adds the zero point and clamps to 8
// bits. A step outside the int16 range saturates the output anyway, so only its sign must be right.
// uint8 output is computed as int8, 128 lower, and its top bit is flipped at the end.
class Narrower {
  public:
    explicit Narrower(const Target& target)
        : ties_(target.ties),
          offset_first_(target.offset_first),
          zero_point_(splat<F32>(float(target.zero_point))),
          offset_((target.offset_first ? 0 : target.zero_point) - (target.is_signed ? 0 : 128)),
          low_(splat<I8>(std::int8_t(target.low - (target.is_signed ? 0 : 128)))),
          high_(splat<I8>(std::int8_t(target.high - (target.is_signed ? 0 : 128)))),
          flip_(splat<U8>(std::uint8_t(target.is_signed ? 0 : 0x80))) {}

    // `Plain` promises ties to even and the offset after rounding.
    template <bool Plain = false>
    INT8_INLINE I32 round(F32 value) const {
        if (Plain) return round_to_even(value);
        if (offset_first_) value += zero_point_;
        const I32 nearest = round_to_even(value);
        if (ties_ == Ties::even) return nearest;
        const F32 rest = value - to_float(nearest);
        if (ties_ == Ties::up) return rest == 0.5f ? nearest + 1 : nearest;
        const I32 sign = (I32)value & INT32_MIN;
        return (F32)((I32)rest ^ sign) == 0.5f ? (I32)((U32)nearest + (U32)(sign >> 31 | 1)) : nearest;
    }

    INT8_INLINE U8 bytes(const I32 (&steps)[kBlockVectors]) const {
        return (U8)smaller(larger(narrow_saturating(steps, offset_), low_), high_) ^ flip_;
    }

  private:
    Ties ties_;
    bool offset_first_;
    F32 zero_point_;
    std::int16_t offset_;
    I8 low_, high_;
    U8 flip_;
};

// `value / 2**bits` to the nearest, with no sum that can overflow. Ties go up, or away where `away` is -1.
class RoundingShift {
  public:
    RoundingShift() = default;
    RoundingShift(I32 bits, bool ties_away)
        : last_(smaller(bits, splat<I32>(1))), first_(bits - last_), away_(ties_away ? -last_ : I32{}) {}

    INT8_INLINE I32 operator()(I32 value) const {
        return (((value + (value >> 31 & away_)) >> first_) + last_) >> last_;
    }

  private:
    I32 last_, first_, away_;
};

// Q31 requantization as in gemmlowp: a left shift, a high multiply (x * M >> 31) and a rounding right shift.
// With two roundings the high multiply rounds. With one it truncates, so the right shift must be at least 1
// to do the rounding. A value that the left shift would overflow saturates the output, and is clamped first.
class FixedRescaler {
  public:
    FixedRescaler() = default;
    INT8_INLINE FixedRescaler(const FixedPoint& fixed, Size first)
        : multiplier_(load_channels<I32>(fixed.multiplier, first)),
          rounds_twice_(fixed.rounds_twice),
          shifts_left_(fixed.shifts_left) {
        const I32 exponent = load_channels<I32>(fixed.exponent, first);
        left_ = larger(exponent + (rounds_twice_ ? 0 : 1), I32{});
        limit_ = INT32_MAX >> left_;
        right_ = RoundingShift(left_ - exponent, rounds_twice_);
    }

    INT8_INLINE I32 operator()(I32 value) const {
        if (shifts_left_) value = (I32)((U32)larger(smaller(value, limit_), ~limit_) << (U32)left_);
        return right_(high_product(value, multiplier_, rounds_twice_));
    }

  private:
    I32 multiplier_, left_, limit_;
    RoundingShift right_;
    bool rounds_twice_, shifts_left_;
};

// A float64 product, ties away from zero: trunc(p + copysign(h, p)), where h is the largest double below
// 0.5 (0.5 itself would round p = h up to 1). A value whose product would overflow int32 saturates the
// output anyway, and is clamped first.
class DoubleRescaler {
  public:
    INT8_INLINE void read(Span<const double> multipliers, Size first) {
        multiplier_ = F64{} + (multipliers.size == 1 ? multipliers.data[0] : 0);
        if (first + kLanes <= multipliers.size) {
            std::memcpy(&multiplier_, multipliers.data + first, sizeof multiplier_);
        } else if (multipliers.size > 1) {
            std::memcpy(&multiplier_, multipliers.data + first, (multipliers.size - first) * sizeof(double));
        }
        const F32 limit = 0x1p20f / __builtin_convertvector(multiplier_, F32);
        limit_ = limit < 0x1p31f ? __builtin_convertvector(smaller(limit, splat<F32>(0x1.fffffep30f)), I32)
                                 : splat<I32>(INT32_MAX);
    }

    INT8_INLINE I32 operator()(I32 value) const {
        constexpr std::int64_t kUnderHalf = 0x3FDFFFFFFFFFFFFF;
        const F64 product =
            __builtin_convertvector(larger(smaller(value, limit_), ~limit_), F64) * multiplier_;
        return __builtin_convertvector(product + (F64)(((I64)product & INT64_MIN) | kUnderHalf), I32);
    }

  private:
    typedef double F64 __attribute__((vector_size(2 * kBytes)));
    typedef std::int64_t I64 __attribute__((vector_size(2 * kBytes)));

    F64 multiplier_;
    I32 limit_;
};

// One vector of bytes holds kBlockVectors / V rows. `steps_of(row, v)` gives the steps of a row's vector v.
template <int V, class Steps>
INT8_INLINE void store_steps(Size row_count, const Narrower& narrower, Size count, std::uint8_t* y,
                             Size y_stride, Steps steps_of) {
    constexpr int kStored = stored_vectors(V), kRows = kBlockVectors / kStored, kWidth = kStored * kLanes;
    const auto narrow = [&](Size row, Size rows) __attribute__((always_inline)) {
        I32 steps[kBlockVectors] = {};
        INT8_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
            if (i % kStored < V && i / kStored < rows) steps[i] = steps_of(row + i / kStored, i % kStored);
        }
        return narrower.bytes(steps);
    };
    Size row = 0;
    if (count == kWidth && (kRows == 1 || y_stride == kWidth)) {
        for (; row + kRows <= row_count; row += kRows) store(y + row * y_stride, narrow(row, kRows));
    } else if (count == kWidth) {
        for (; row + kRows <= row_count; row += kRows) {
            const U8 bytes = narrow(row, kRows);
            INT8_UNROLL for (int i = 0; i < kRows; ++i) {
                std::memcpy(y + (row + i) * y_stride, reinterpret_cast<const char*>(&bytes) + i * kWidth,
                            kWidth);
            }
        }
    }
    for (; row < row_count; row += kRows) {
        const Size rows = kRows == 1 ? 1 : smaller<Size>(kRows, row_count - row);
        const U8 bytes = narrow(row, rows);
        INT8_UNROLL for (int i = 0; i < kRows; ++i) {
            if (i < rows) store_part(y + (row + i) * y_stride, bytes, i * kWidth, count);
        }
    }
}

// `rescale(sums, v)` gives the steps of a row's vector v.
template <int V, class Rescale>
INT8_INLINE void store_bytes(const Block block, const Narrower& narrower, Size count, std::uint8_t* y,
                             Size y_stride, Rescale rescale) {
    store_steps<V>(block.rows, narrower, count, y, y_stride,
                   [&](Size row, int v) __attribute__((always_inline)) {
                       return rescale(load<I32>(block.sums + (row * stored_vectors(V) + v) * kLanes), v);
                   });
}

template <int V>
void finish_bytes(const Block& block, const Epilogue& epilogue, Size first, Size count, std::uint8_t* y,
                  Size y_stride) {
    const Narrower narrower(epilogue.target);
    if (epilogue.output == Output::bytes_by_fixed_point) {
        FixedRescaler rescalers[V];
        INT8_UNROLL for (int v = 0; v < V; ++v) rescalers[v] =
            FixedRescaler(epilogue.fixed, first + v * kLanes);
        return store_bytes<V>(block, narrower, count, y, y_stride,
                              [&](I32 sums, int v) { return rescalers[v](sums); });
    }
    if (epilogue.output == Output::bytes_by_double) {
        DoubleRescaler rescalers[V];
        for (int v = 0; v < V; ++v) rescalers[v].read(epilogue.precise_multiplier, first + v * kLanes);
        return store_bytes<V>(block, narrower, count, y, y_stride,
                              [&](I32 sums, int v) { return rescalers[v](sums); });
    }
    F32 multipliers[V];
    INT8_UNROLL for (int v = 0; v < V; ++v) multipliers[v] =
        load_channels<F32>(epilogue.multiplier, first + v * kLanes);
    if (epilogue.target.ties == Ties::even && !epilogue.target.offset_first) {
        return store_bytes<V>(block, narrower, count, y, y_stride, [&](I32 sums, int v) {
            return narrower.round<true>(to_float(sums) * multipliers[v]);
        });
    }
    store_bytes<V>(block, narrower, count, y, y_stride,
                   [&](I32 sums, int v) { return narrower.round(to_float(sums) * multipliers[v]); });
}

template <int V>
void finish_words(const Block block, const Epilogue& epilogue, Size first, Size count, std::int32_t* y,
                  Size y_stride) {
    const Output output = epilogue.output;
    const bool biased = epilogue.float_bias.size != 0;
    F32 multipliers[V], biases[V];
    INT8_UNROLL for (int v = 0; v < V; ++v) {
        multipliers[v] = load_channels<F32>(epilogue.multiplier, first + v * kLanes);
        biases[v] = biased ? load_channels<F32>(epilogue.float_bias, first + v * kLanes) : splat<F32>(-0.0f);
    }
    for (Size row = 0; row < block.rows; ++row) {
        INT8_UNROLL for (int v = 0; v < V; ++v) {
            I32 words = load<I32>(block.sums + (row * stored_vectors(V) + v) * kLanes);
            if (output == Output::float32) {
                words = (I32)(to_float(words) * multipliers[v] + biases[v]);
            } else if (output == Output::float32_fused) {
                words = (I32)fused_multiply_add(to_float(words), multipliers[v], biases[v]);
            }
            std::int32_t* to = y + row * y_stride + v * kLanes;
            if (v + 1 < V || count == V * kLanes) {
                store(to, words);
            } else {
                store_part(to, (U8)words, 0, (count - v * kLanes) * sizeof(std::int32_t));
            }
        }
    }
}

void finish(const Block& block, const Epilogue& epilogue, Size first, Size count, void* y, Size y_stride) {
    with_constant<kPanelVectors>(block.vectors, [&](auto vectors) {
        constexpr int V = decltype(vectors)::value;
        if (epilogue.item == 4) {
            finish_words<V>(block, epilogue, first, count, static_cast<std::int32_t*>(y), y_stride);
        } else {
            finish_bytes<V>(block, epilogue, first, count, static_cast<std::uint8_t*>(y), y_stride);
        }
    });
}

}  // namespace
}  // namespace int8
