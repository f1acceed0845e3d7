//! DataNorm's summary. A device without `f64` holds each number as the sum of two `f32`.

use cubecl::prelude::*;

use super::access::*;
use super::moments::mean_gap;
use super::team::team_number;
use super::{Number, Role, Size, Variant};

type Pair = Vector<Wide, Const<2>>;

#[cube]
fn pair(high: Wide, low: Wide) -> Pair {
    let mut both = Pair::new(high);
    both.insert(1usize, low);
    both
}

#[cube]
fn single(value: Wide) -> Pair {
    pair(value, constant::<Wide>(0.0))
}

#[cube]
fn load_pair(#[comptime] role: Role, index: usize, #[comptime] v: Variant) -> Pair {
    if comptime![v.portable] {
        load::<Pair>(role, index, v)
    } else {
        single(load::<Wide>(role, index, v))
    }
}

#[cube]
fn store_pair(#[comptime] role: Role, index: usize, value: Pair, #[comptime] v: Variant) {
    if comptime![v.portable] {
        store::<Pair>(role, index, value, v);
    } else {
        store::<Wide>(role, index, value.extract(0usize) + value.extract(1usize), v);
    }
}

#[cube]
fn add(a: Pair, b: Pair, #[comptime] v: Variant) -> Pair {
    let (sum, lost) = two_sum::<Wide>(a.extract(0usize), b.extract(0usize), v);
    let rest = kept::<Wide>(lost + a.extract(1usize) + b.extract(1usize), v);
    let (high, low) = two_sum::<Wide>(sum, rest, v);
    pair(high, low)
}

/// An `f32` as two halves whose products are exact.
#[cube]
fn halves(value: Wide, #[comptime] v: Variant) -> (Wide, Wide) {
    let high = Wide::reinterpret(u32::reinterpret(value) & 0xffff_f000u32);
    (high, kept::<Wide>(value - high, v))
}

/// `dividend - quotient * divisor`, with none of the product lost. WGSL's `fma` need not be fused.
#[cube]
fn remainder(dividend: Wide, quotient: Wide, divisor: Wide, #[comptime] v: Variant) -> Wide {
    if comptime![v.portable] {
        let (quotient, divisor) = (halves(quotient, v), halves(divisor, v));
        let rest = kept::<Wide>(dividend - quotient.0 * divisor.0, v);
        let rest = kept::<Wide>(rest - quotient.0 * divisor.1, v);
        kept::<Wide>(rest - quotient.1 * divisor.0, v) - quotient.1 * divisor.1
    } else {
        fma(-quotient, divisor, dividend)
    }
}

/// Whether a summary can normalise.
#[cube]
fn is_usable(size: Pair, sum: Pair, square_sum: Pair) -> bool {
    let (size, sum, square_sum) =
        (size.extract(0usize), sum.extract(0usize), square_sum.extract(0usize));
    let finite = is_finite::<Wide>(size) && is_finite::<Wide>(sum) && is_finite::<Wide>(square_sum);
    finite && min(size, square_sum) > constant::<Wide>(0.0)
}

/// A column's summary as moments whose variance is `1 / scale^2`, or NaN if it is not usable.
#[cube]
pub fn summary_moments(column: usize, #[comptime] v: Variant) -> Four {
    let (size, sum) = (load_pair(Role::BatchSize, column, v), load_pair(Role::BatchSum, column, v));
    let square_sum = load_pair(Role::BatchSquareSum, column, v);
    let count = size.extract(0usize);
    let mean = kept::<Wide>(sum.extract(0usize) / count, v);
    let rest = kept::<Wide>(remainder(sum.extract(0usize), mean, count, v), v);
    let low = (rest + sum.extract(1usize) - mean * size.extract(1usize)) / count;
    let (mean, low) = two_sum::<Wide>(mean, low, v);
    let high = Real::cast_from(mean);
    let low = Real::cast_from(kept::<Wide>(mean - Wide::cast_from(high), v) + low);
    let variance = Real::cast_from(square_sum.extract(0usize) / count);
    four(
        real(1.0),
        high,
        low,
        select(is_usable(size, sum, square_sum), variance, number(Number::NaN)),
    )
}

#[cube]
fn decayed(#[comptime] role: Role, column: usize, increment: Pair, #[comptime] v: Variant) -> Pair {
    let old = load_pair(role, column, v);
    let forgotten = rounded::<Wide, Const<2>>(old * Pair::new(-wide_number(Number::Forgetting)), v);
    add(add(old, forgotten, v), increment, v)
}

/// `summary = decay * summary + increment`, unless that would spoil it.
#[cube]
fn absorb_column(column: usize, size: Pair, sum: Pair, square_sum: Pair, #[comptime] v: Variant) {
    let size = decayed(Role::BatchSize, column, size, v);
    let sum = decayed(Role::BatchSum, column, sum, v);
    let square_sum = decayed(Role::BatchSquareSum, column, square_sum, v);
    if is_usable(size, sum, square_sum) {
        store_pair(Role::BatchSize, column, size, v);
        store_pair(Role::BatchSum, column, sum, v);
        store_pair(Role::BatchSquareSum, column, square_sum, v);
    }
}

/// Makes a column's increment from the batch's moments, and writes or absorbs it.
#[cube]
pub fn summarize(column: usize, batch: Four, #[comptime] v: Variant) {
    let (zero, one) = (constant::<Wide>(0.0), constant::<Wide>(1.0));
    let rows = Wide::cast_from(batch.extract(0usize));
    let gap = Wide::cast_from(mean_gap(batch, summary_moments(column, v), v));
    let eps = wide_number(Number::IncrementEps) * select(small(Size::SlotDim) > 0, rows, one);
    let spread = Wide::cast_from(batch.extract(3usize)) + gap * gap + eps;
    let mean = Wide::cast_from(batch.extract(1usize)) + Wide::cast_from(batch.extract(2usize));

    let all_rows = pair(wide_number(Number::BatchHigh), wide_number(Number::BatchLow));
    let size =
        select(rows > zero, select(flag(Size::CountsRows), all_rows, single(one)), single(zero));
    let sum = single(select(rows > zero, size.extract(0usize) * mean, zero));
    let square_sum = single(select(rows > zero, size.extract(0usize) * spread, zero));
    if comptime![v.has(Role::Increment)] {
        let columns = small(Size::Channels) as usize;
        store_pair(Role::Increment, column, size, v);
        store_pair(Role::Increment, columns + column, sum, v);
        store_pair(Role::Increment, 2 * columns + column, square_sum, v);
    }
    if flag(Size::Absorbs) {
        absorb_column(column, size, sum, square_sum, v);
    }
}

/// The kernel that absorbs a finished increment, with a thread for each column.
#[cube]
pub fn absorb(#[comptime] v: Variant) {
    let (column, columns) = (team_number(UNIT_POS_X) as usize, size(Size::Channels));
    if column < columns {
        let size = load_pair(Role::Increment, column, v);
        let sum = load_pair(Role::Increment, columns + column, v);
        absorb_column(column, size, sum, load_pair(Role::Increment, 2 * columns + column, v), v);
    }
}
