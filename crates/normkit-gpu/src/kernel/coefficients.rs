//! From statistics and parameters to the activation's input. Both passes come through here, so
//! they agree on every bit of it.

use std::f64::consts::TAU;

use cubecl::prelude::*;

use super::access::*;
use super::moments::estimate;
use super::unit::{Site, read, slots_in_cube};
use super::{Number, Role, Size, Source, Variant, Walk};

/// The `scale` and `shift` in `xh = (x - high) * scale + shift`.
#[cube]
pub fn whitening(moments: Four, #[comptime] v: Variant) -> (Real, Real) {
    let variance = estimate(moments, flag(Size::Unbiased)) + number(Number::Eps);
    // Below the normal range, the scale would be finite and wrong.
    let smallest =
        real(comptime![if v.double { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() }]);
    let usable = select(variance < smallest, number(Number::NaN), variance);
    let scale = select(moments.extract(0usize) > real(0.0), usable.inverse_sqrt(), real(0.0));
    (scale, -moments.extract(2usize) * scale)
}

/// A PCG hash.
#[cube]
fn scramble(bits: u32) -> u32 {
    let state = bits * 747_796_405u32 + 2_891_336_453u32;
    let mixed = ((state >> ((state >> 28) + 4)) ^ state) * 277_803_737u32;
    (mixed >> 22) ^ mixed
}

/// In `(0, 1)`.
#[cube]
fn uniform(bits: u32) -> Real {
    (Real::cast_from(bits >> 9) + real(0.5)) * real(comptime![0.5f64.powi(23)])
}

/// The `gain` and `shift` that noise puts on a channel's `xh`.
#[cube]
pub fn noise(channel: u32, #[comptime] v: Variant) -> (Real, Real) {
    if comptime![v.noise] {
        let seed = scramble(scramble(small(Size::SeedHigh)) ^ small(Size::SeedLow));
        let first = scramble(scramble(channel) ^ seed);
        // Box-Muller: two uniform values give two independent standard normals.
        let radius = number(Number::Noise) * (uniform(first).ln().abs() * real(2.0)).sqrt();
        let angle = (uniform(scramble(first + seed)) - real(0.5)) * real(TAU);
        (real(1.0) + radius * angle.cos(), radius * angle.sin())
    } else {
        (real(1.0), real(0.0))
    }
}

#[cube]
fn parameter<T: CubePrimitive>(
    #[comptime] role: Role,
    index: usize,
    #[comptime] default: f64,
    #[comptime] v: Variant,
) -> T {
    if comptime![!v.has(role)] {
        T::cast_from(real(default))
    } else if comptime![role == Role::Slopes && v.shared_slope] {
        load::<T>(role, 0usize, v)
    } else {
        load::<T>(role, index, v)
    }
}

/// A channel's weight and bias, with its noise. Rows have theirs elsewhere.
#[cube]
pub fn channel_parameters(channel: u32, #[comptime] v: Variant) -> (Real, Real) {
    if comptime![v.is_row_wise()] {
        (real(1.0), real(0.0))
    } else {
        let weight = parameter::<Real>(Role::Weight, channel as usize, 1.0, v);
        let bias = parameter::<Real>(Role::Bias, channel as usize, 0.0, v);
        if comptime![v.noise] {
            let (gain, shift) = noise(channel, v);
            (weight * gain, fma(weight, shift, bias))
        } else {
            (weight, bias)
        }
    }
}

/// Posts a slot's coefficients for its team. `pulls` are the means of `weight * g`, and of that
/// times `xh`.
#[cube]
pub fn publish(
    board: &mut Shared<[Four]>,
    channel: u32,
    moments: Four,
    pulls: Four,
    #[comptime] v: Variant,
) {
    let (scale, shift) = if comptime![v.source == Source::Nothing] {
        (real(1.0), real(0.0))
    } else {
        whitening(moments, v)
    };
    let (mean, tilt, lift) =
        (moments.extract(1usize), -pulls.extract(1usize), -pulls.extract(0usize));
    let (first, second) = (UNIT_POS_X as usize, (UNIT_POS_X + slots_in_cube(v)) as usize);
    if comptime![v.is_row_wise()] {
        board[first] = four(mean, real(0.0), real(0.0), real(0.0));
        board[second] = four(scale, shift, tilt, lift);
    } else {
        let (weight, bias) = channel_parameters(channel, v);
        let slope = parameter::<Real>(Role::Slopes, channel as usize, 0.0, v);
        board[first] = four(mean, weight * scale, fma(weight, shift, bias), slope);
        board[second] = four(scale, shift, tilt * scale, fma(tilt, shift, lift));
    }
}

/// `z = distance * weight + bias` and `dx = weight * g + scale * (tilt * distance + lift)`, where
/// the distance is `x - mean`. In a row it is `xh`, and the scale multiplies all of `dx`.
#[derive(CubeType, Clone, Copy)]
pub struct Coefficients {
    pub mean: Values,
    pub weight: Values,
    pub bias: Values,
    pub slope: Values,
    pub scale: Values,
    pub shift: Values,
    pub tilt: Values,
    pub lift: Values,
}

#[cube]
fn posted(
    board: &Shared<[Four]>,
    at: u32,
    #[comptime] part: usize,
    #[comptime] v: Variant,
) -> Values {
    let mut values = Values::new(board[at as usize].extract(part));
    #[unroll]
    for lane in 1..comptime![v.lanes()] {
        let index = at as usize + lane * small(Size::Teams) as usize;
        values.insert(lane, board[index].extract(part));
    }
    values
}

/// What the team's slots have published.
#[cube]
pub fn collect(board: &Shared<[Four]>, team: u32, #[comptime] v: Variant) -> Coefficients {
    let second = team + slots_in_cube(v);
    Coefficients {
        mean: posted(board, team, 0usize, v),
        weight: posted(board, team, 1usize, v),
        bias: posted(board, team, 2usize, v),
        slope: posted(board, team, 3usize, v),
        scale: posted(board, second, 0usize, v),
        shift: posted(board, second, 1usize, v),
        tilt: posted(board, second, 2usize, v),
        lift: posted(board, second, 3usize, v),
    }
}

/// The forward pass at one vector, up to the activation.
#[derive(CubeType, Clone, Copy)]
pub struct Point {
    pub distance: Values,
    pub z: Values,
    pub weight: Values,
    pub slope: Values,
}

#[cube]
pub fn point(site: &Site, unit: &Coefficients, #[comptime] v: Variant) -> Point {
    let (mean, scale, shift) = if comptime![v.walk == Walk::Across] {
        let moments = load::<Four>(Role::Statistics, site.row, v);
        let (scale, shift) = whitening(moments, v);
        (Values::new(moments.extract(1usize)), Values::new(scale), Values::new(shift))
    } else {
        (unit.mean, unit.scale, unit.shift)
    };
    let centred = rounded::<Real, Width>(read(Role::X, site, v) - mean, v);
    let (distance, weight, bias, slope) = if comptime![v.is_row_wise()] {
        (
            fma(centred, scale, shift),
            parameter::<Values>(Role::Weight, site.column, 1.0, v),
            parameter::<Values>(Role::Bias, site.column, 0.0, v),
            parameter::<Values>(Role::Slopes, site.column, 0.0, v),
        )
    } else {
        (centred, unit.weight, unit.bias, unit.slope)
    };
    let mut z = fma(distance, weight, bias);
    if comptime![v.has(Role::Residual)] {
        z += read(Role::Residual, site, v);
    }
    Point { distance, z, weight, slope }
}
