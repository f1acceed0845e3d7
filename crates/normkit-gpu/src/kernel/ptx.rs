//! What CUDA C++ would compile badly, or only with NVIDIA's headers.

use cubecl::prelude::*;
use normkit::DType;

use super::access::{Held, HeldCount, Real, ValueCount, Values, WordCount};
use super::{Role, Variant};

/// Stores 16 bytes at a time. A plain assignment would store a vector value by value.
#[cube]
pub fn store_words(
    target: *mut Vector<Held, HeldCount>,
    words: Vector<u32, WordCount>,
    #[comptime] count: usize,
) {
    #[unroll]
    for part in 0..comptime![count.div_ceil(4)] {
        let offset = comptime![16 * part];
        let (a, b) = (words.extract(comptime![4 * part]), words.extract(comptime![4 * part + 1]));
        if comptime![count == 2] {
            gpu_asm!(
                "st.global.v2.b32 [{}], {{{}, {}}};",
                mem_out(_) target, in(_) a, in(_) b, options(explicit_mem)
            );
        } else {
            let c = words.extract(comptime![4 * part + 2]);
            let d = words.extract(comptime![4 * part + 3]);
            gpu_asm!(
                "st.global.v4.b32 [{}+{offset}], {{{}, {}, {}, {}}};",
                mem_out(_) target, in(_) a, in(_) b, in(_) c, in(_) d, options(explicit_mem)
            );
        }
    }
}

/// One of the two half values in a word.
#[cube]
fn widen(word: u32, #[comptime] upper: bool, #[comptime] dtype: DType) -> f32 {
    if comptime![dtype == DType::BF16] {
        f32::reinterpret(if comptime![upper] { word & 0xffff_0000u32 } else { word << 16 })
    } else {
        let half = comptime![if upper { "high" } else { "low" }];
        let value: f32;
        gpu_asm!(
            "{{ .reg .b16 low, high; mov.b32 {{low, high}}, {word}; cvt.f32.f16 {value}, {half}; }}",
            value = out(_) value, word = in(_) word, options(pure, nomem)
        );
        value
    }
}

/// The upper half is the nearest `bf16`, with ties to even.
#[cube]
fn round_to_upper_half(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(value.is_nan(), 0x7fff_0000u32, bits + 0x7fff + ((bits >> 16) & 1))
}

/// Two values, rounded to a half type, in one word.
#[cube]
fn narrow(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] v: Variant) -> u32 {
    if comptime![v.rounds_pairs] {
        let name = comptime![if dtype == DType::BF16 { "bf16" } else { "f16" }];
        let word: u32;
        gpu_asm!(
            "cvt.rn.{name}x2.f32 {word}, {high}, {low};",
            word = out(_) word, high = in(_) high, low = in(_) low, options(pure, nomem)
        );
        word
    } else if comptime![dtype == DType::BF16] {
        (round_to_upper_half(low) >> 16) | (round_to_upper_half(high) & 0xffff_0000u32)
    } else {
        let word: u32;
        gpu_asm!(
            "{{ .reg .b16 low, high; cvt.rn.f16.f32 low, {low}; cvt.rn.f16.f32 high, {high};",
            "mov.b32 {word}, {{low, high}}; }}",
            word = out(_) word, low = in(_) low, high = in(_) high, options(pure, nomem)
        );
        word
    }
}

/// The values in an element of a [packed](Variant::packed) buffer.
#[cube]
pub fn unpack(
    held: Vector<Held, HeldCount>,
    #[comptime] role: Role,
    #[comptime] v: Variant,
) -> Vector<f32, ValueCount> {
    let dtype = comptime![v.packed(role).expect("a packed buffer")];
    let first = widen(u32::cast_from(held.extract(0usize)), false, dtype);
    let mut values = Vector::<f32, ValueCount>::new(first);
    #[unroll]
    for lane in 1..comptime![v.count(role)] {
        let word = u32::cast_from(held.extract(comptime![lane / 2]));
        values.insert(lane, widen(word, comptime![lane % 2 == 1], dtype));
    }
    values
}

#[cube]
pub fn pack(
    values: Vector<f32, ValueCount>,
    #[comptime] role: Role,
    #[comptime] v: Variant,
) -> Vector<Held, HeldCount> {
    let dtype = comptime![v.packed(role).expect("a packed buffer")];
    let second = values.extract(comptime![v.count(role).min(2) - 1]);
    let first = narrow(values.extract(0usize), second, dtype, v);
    let mut held = Vector::<Held, HeldCount>::new(Held::cast_from(first));
    #[unroll]
    for word in 1..comptime![v.count(role).div_ceil(2)] {
        let low = values.extract(comptime![2 * word]);
        let high = values.extract(comptime![2 * word + 1]);
        held.insert(word, Held::cast_from(narrow(low, high, dtype, v)));
    }
    held
}

#[cube]
fn approximate_one(value: Real, #[comptime] inverts: bool) -> Real {
    let name = comptime![if inverts { "rcp" } else { "ex2" }];
    let result: Real;
    gpu_asm!(
        "{name}.approx.ftz.f32 {result}, {value};",
        result = out(_) result, value = in(_) value, options(pure, nomem)
    );
    result
}

/// The reciprocals or else the powers of 2, in `f32`, with one instruction each. They are right to
/// two units in the last place, and 0 below the normal range.
#[cube]
pub fn approximate(values: Values, #[comptime] inverts: bool, #[comptime] v: Variant) -> Values {
    let mut results = Values::new(approximate_one(values.extract(0usize), inverts));
    #[unroll]
    for lane in 1..comptime![v.width] {
        results.insert(lane, approximate_one(values.extract(lane), inverts));
    }
    results
}
