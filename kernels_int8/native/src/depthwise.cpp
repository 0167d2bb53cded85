// Depthwise convolution. No device saturates here, so the sums are always exact. A task computes one panel
// of channels over a strip of the image. Each input line is interleaved once (see simd/products.h) into a
// ring buffer that stays in the L1 cache.
#include <cstring>

#include "layer.h"

namespace int8 {
namespace {

constexpr Size kBlockVectorCount = 128;  // vectors of sums that wait for one call of the epilogue

// The weights as the backend multiplies them: `per_line` vectors for each kernel line of each pass.
struct Taps {
    const std::int8_t* panels;
    const std::int32_t* sums;
    Size passes, per_line;
};

// Turns quads of int8 into pairs of int16. Those hold w - zw whole, so the passes are summed into one.
void widen_weights(const Backend& backend, const Geometry& g, const DepthwiseWeights& weights,
                   std::uint32_t* pairs) {
    const Size lines = g.depth.kernel * g.height.kernel, quads = ceil_div(g.width.kernel, kQuad);
    for (Size index = 0; index * Panel::width(backend) < g.channels; ++index) {
        const Panel panel(backend, index, g.channels);
        const Size width = panel.vectors * backend.lanes, pass_bytes = lines * quads * width * kQuad;
        const std::int8_t* from = weights.panels + panel.first * weights.passes * lines * quads * kQuad;
        for (Size line = 0; line < lines; ++line) {
            for (Size tap = 0; tap < g.width.kernel; tap += 2, pairs += width) {
                // Both layouts have a lane's last tap first.
                const Size quad = tap / kQuad, end = std::min(tap + 2, g.width.kernel);
                const int skipped = int(std::min((quad + 1) * kQuad, g.width.kernel) - end);
                const std::uint32_t kept = end - tap == 2 ? ~0u : 0xFFFF;
                std::int32_t newer[kMaxPanel] = {}, older[kMaxPanel] = {};
                for (Size pass = 0; pass < weights.passes; ++pass) {
                    std::uint32_t words[kMaxPanel];
                    std::memcpy(words, from + pass * pass_bytes + (line * quads + quad) * width * kQuad,
                                width * kQuad);
                    for (Size i = 0; i < width; ++i) {
                        newer[i] += std::int32_t(words[i] << (24 - 8 * skipped)) >> 24;
                        older[i] += std::int32_t(words[i] << (16 - 8 * skipped)) >> 24;
                    }
                }
                for (Size i = 0; i < width; ++i)
                    pairs[i] = (std::uint32_t(older[i]) << 16 | (newer[i] & 0xFFFF)) & kept;
            }
        }
    }
}

// Output pixels [left, right) of lines [top, bottom) in one plane of one image.
struct Strip {
    Size image, plane, top, bottom, left, right;
};

void convolve_strip(const Backend& backend, const Layer& layer, const Taps& weights, const Panel& panel,
                    const Strip& strip) {
    const Geometry& g = layer.geometry;
    const Size pixels = strip.right - strip.left, pixel_bytes = panel.vectors * backend.lanes * kQuad;
    const Size reach = (pixels - 1) * g.width.stride + span_of(g.width),
               first_x = strip.left * g.width.stride - g.width.before;
    const Size before = std::clamp<Size>(-first_x, 0, reach);
    const Size inside = std::clamp<Size>(g.width.input - first_x - before, 0, reach - before);
    const Size taps_per_pass = g.depth.kernel * g.height.kernel * weights.per_line;
    const Size ring_lines = span_of(g.height), slots = volume(g.depth.kernel, ring_lines),
               taps = weights.passes * taps_per_pass;
    const Size slot_bytes = volume(reach, pixel_bytes), ring_bytes = volume(slots, slot_bytes);
    const Size spare_bytes = inside * g.channels + backend.lanes;

    const Scratch scratch(Scratch::task, ring_bytes + (slots + taps) * sizeof(Size) + spare_bytes);
    auto* held = reinterpret_cast<Size*>(scratch.data() + ring_bytes);  // the padded line in each slot
    auto* tap_quads = reinterpret_cast<const std::uint8_t**>(held + slots);
    auto* spare = reinterpret_cast<std::uint8_t*>(tap_quads + taps);
    std::fill_n(held, slots, -1);

    const Size input_size = g.batch * g.depth.input * g.height.input * g.width.input * g.channels;
    const auto interleave = [&](Size z, Size y, std::uint8_t* slot) {
        Line line{nullptr, g.channels, reach, 0, 0, g.width.dilation, layer.encoding};
        if (inside && z >= 0 && z < g.depth.input && y >= 0 && y < g.height.input) {
            const Size pixel =
                ((strip.image * g.depth.input + z) * g.height.input + y) * g.width.input + first_x + before;
            const Size offset = pixel * g.channels + panel.first,
                       needed = (inside - 1) * g.channels + panel.count;
            line = {layer.x + offset,        g.channels,       before,        inside,
                    reach - before - inside, g.width.dilation, layer.encoding};
            // Whole-vector loads would read past the end of the tensor here, so read from a padded copy.
            if (offset + needed + panel.vectors * backend.lanes - panel.count > input_size) {
                line.pixels = static_cast<std::uint8_t*>(std::memcpy(spare, line.pixels, needed));
            }
        }
        backend.interleave(line, panel.vectors, slot);
    };

    const int zero_point = layer.encoding.zero_point - backend.exact_offset;
    const Start start(layer.epilogue, panel.first, panel.count, zero_point, weights.sums + panel.first);
    const DepthwiseRow row{
        {tap_quads, taps}, g.width.stride, weights.panels + panel.first * taps * kQuad, start.values};
    alignas(64) std::int32_t sums[kBlockVectorCount * kMaxLanes];
    // Whole lines follow each other in the output, and so can share a call of the epilogue.
    const Size block_rows =
        pixels == g.width.output ? kBlockVectorCount * backend.lanes / panel.row_stride : pixels;
    const Tile tile(backend, layer.sink, layer.epilogue.item, panel.first, panel.count, block_rows);
    const Size first_line = (strip.image * g.depth.output + strip.plane) * g.height.output;
    const Size advance = g.height.stride % ring_lines;
    const Epilogue& epilogue = layer.epilogue;
    const bool is_fused = backend.depthwise_to_bytes && taps == kFusedLines &&
                          epilogue.output == Output::bytes_by_float && epilogue.target.ties == Ties::even &&
                          !epilogue.target.offset_first;
    Size waiting = 0, top_slot = 0;
    for (Size line = strip.top; line < strip.bottom; ++line) {
        Size tap = 0;
        for (Size kz = 0; kz < g.depth.kernel; ++kz) {
            for (Size below = 0; below < ring_lines; below += g.height.dilation) {
                const Size y = line * g.height.stride + below, turned = top_slot + below;
                const Size index = kz * ring_lines + (turned < ring_lines ? turned : turned - ring_lines);
                std::uint8_t* slot = scratch.data() + index * slot_bytes;
                if (held[index] != y) {
                    interleave(strip.plane * g.depth.stride + kz * g.depth.dilation - g.depth.before,
                               y - g.height.before, slot);
                    held[index] = y;
                }
                for (Size lane = 1; lane <= weights.per_line; ++lane) {
                    const Size last_tap = std::min(lane * backend.lane_taps, g.width.kernel) - 1;
                    tap_quads[tap++] = slot + last_tap * g.width.dilation * pixel_bytes;
                }
            }
        }
        for (; tap < taps; ++tap) tap_quads[tap] = tap_quads[tap - taps_per_pass];
        top_slot += top_slot + advance < ring_lines ? advance : advance - ring_lines;

        const Size first_pixel = (first_line + line) * g.width.output + strip.left - waiting;
        const Block block{sums + waiting * panel.row_stride, pixels, panel.vectors};
        if (is_fused) {
            backend.depthwise_to_bytes(row, block, epilogue, panel.first, panel.count,
                                       tile.at(first_pixel) + waiting * tile.stride(), tile.stride());
        } else {
            backend.depthwise(row, block);
        }
        waiting += pixels;
        if (waiting + pixels > block_rows || line + 1 == strip.bottom) {
            if (!is_fused) {
                backend.finish({sums, waiting, panel.vectors}, epilogue, panel.first, panel.count,
                               tile.at(first_pixel), tile.stride());
            }
            tile.flush(first_pixel, waiting);
            waiting = 0;
        }
    }
}

}  // namespace

void convolve_depthwise(const Host& whole_host, const Layer& layer, const DepthwiseWeights& weights) {
    const Backend& backend = whole_host.backend;
    const Geometry& g = layer.geometry;
    if (g.output_pixels() == 0) return;
    const double vectors = double(g.output_pixels()) * ceil_div(g.channels, backend.lanes);
    const double cycles = vectors * (6 + g.taps() / 4);
    const Host host = whole_host.sized_for(cycles);

    Taps taps{weights.panels, weights.sums, weights.passes, ceil_div(g.width.kernel, backend.lane_taps)};
    const Size words =
        volume(g.depth.kernel, g.height.kernel, taps.per_line, round_up(g.channels, backend.lanes));
    const Scratch pairs(Scratch::weights, backend.lane_taps == kQuad ? 0 : words * kQuad);
    if (backend.lane_taps != kQuad) {
        widen_weights(backend, g, weights, reinterpret_cast<std::uint32_t*>(pairs.data()));
        taps.panels = reinterpret_cast<const std::int8_t*>(pairs.data()), taps.passes = 1;
    }

    const Size panels = ceil_div(g.channels, Panel::width(backend)), planes = g.batch * g.depth.output;
    const Size fitting = kBlockVectorCount * backend.lanes / Panel(backend, 0, g.channels).row_stride;
    const Size strips = ceil_div(g.width.output, ceil_div(fitting, g.width.stride));

    // Threads take bands of lines, as they do in the layers before and after, unless the image is too flat.
    const Size wanted = ceil_div(host.tasks_for(cycles), planes * strips * panels);
    const Size bands = std::min(g.height.output >= 4 * host.threads ? round_up(wanted, host.threads) : wanted,
                                g.height.output);
    parallel_for(host, planes * bands * strips * panels, [&](Size task) {
        const Size strip = task / panels % strips, band = task / panels / strips % bands,
                   plane = task / panels / strips / bands;
        convolve_strip(backend, layer, taps, Panel(backend, task % panels, g.channels),
                       {plane / g.depth.output, plane % g.depth.output, band * g.height.output / bands,
                        (band + 1) * g.height.output / bands, strip * g.width.output / strips,
                        (strip + 1) * g.width.output / strips});
    });
}

}  // namespace int8
