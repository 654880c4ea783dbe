// Decoders for a lane that takes a unit and its twin: see `Format::TWIN`.
//
// They give what those of formats.cuh give, in steps that are the same for both twins as far as can
// be, so that the compiler takes them once. For a single unit they are the longer way.
#pragma once
#include "formats.cuh"

template <class T>
DEVICE u32 twin_word(typename T::Block b, int unit, int i, Table table) { return T::word(b, unit, i, table); }

template <class T>
DEVICE Scales twin_scales(typename T::Block b, int unit) { return T::scales(b, unit); }

// The bits are moved into place for the second twin, and a multiplication brings the first one's.
template <>
DEVICE u32 twin_word<Q3_K>(Q3_K::Block b, int unit, int i, Table) {
    const u32 low = b.moved_word(32 + 32 * (unit >> 2), i, 3 - 2 * (unit & 2)), high = b.moved_word(0, i, 6 - (unit & 6));
    return mask_and_flip(unit & 1 ? low : 4 * low, 0x60606060u, mask_and_flip(unit & 1 ? high : 2 * high, SIGNS, SIGNS));
}

template <>
DEVICE u32 twin_word<Q6_K>(Q6_K::Block b, int unit, int i, Table) {
    const u32 low = b.word(64 * (unit >> 2) + 32 * (unit & 1), i);
    const u32 high = b.moved_word(128 + 32 * (unit >> 2), i, 2 - 2 * (unit & 1));
    return mask_and_flip(unit & 2 ? low >> 2 : 4 * low, 0x3c3c3c3cu, mask_and_flip(unit & 2 ? high : 16 * high, 0xc0c0c0c0u, SIGNS));
}

DEVICE Scales twin_six_bit_scales(BlockView<16> b, int unit, float centre) {
    const Word4 head = *(const Word4*)(b.base + b.at);
    // Bytes 0 and 1 are for the scales, and bytes 2 and 3 for the minimums.
    const u32 lanes = 0x5410 + 0x1111 * (unit & 2), first = permute_bytes(head.y, head.z, lanes);
    const u32 nibbles = permute_bytes(head.w, head.w >> 4, lanes), from_nibbles = 0x0f0f0f0f * (unit >> 2);
    const u32 four = (nibbles & from_nibbles) | (first >> 2 * (unit >> 2) & (0x3f3f3f3f ^ from_nibbles));
    // A dot product takes a byte out without the shifter, which the codes keep busy.
    const auto byte_times = [&](int i, float factor) { return scaled_dot(dot4_unsigned(four, 1 << 8 * i, BIAS_BITS), factor); };
    const float scale = byte_times(unit & 1, half_to_float(head.x) * (centre / 128));
    return one_scale(scale, fmaf(scale, 128, -byte_times(2 + (unit & 1), half_to_float(head.x >> 16))));
}

template <>
DEVICE Scales twin_scales<Q4_K>(Q4_K::Block b, int unit) { return twin_six_bit_scales(b, unit, 8); }

template <>
DEVICE Scales twin_scales<Q5_K>(Q5_K::Block b, int unit) { return twin_six_bit_scales(b, unit, 16); }
