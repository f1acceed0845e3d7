//! From statistics and parameters to the activation's input. Both passes come through here, so
//! they agree on every bit of it.

use std::f64::consts::TAU;

use cubecl::prelude::*;

use super::access::*;
use super::moments::estimate;
use super::team::slots_in_cube;
use super::unit::{Site, Slot, pitch, read};
use super::{Focus, Form, Job, Number, Role, Size, Source, Variant, Walk};

/// Whether eps stands in for the variance. As a floor it comes squared.
#[cube]
pub fn is_floored(moments: Four) -> bool {
    flag(Size::EpsIsFloor) && estimate(moments, flag(Size::Unbiased)) < number(Number::Eps)
}

/// The `scale` and `shift` in `xh = (x - high) * scale + shift`.
#[cube]
pub fn whitening(moments: Four, #[comptime] v: Variant) -> (Real, Real) {
    let (variance, eps) = (estimate(moments, flag(Size::Unbiased)), number(Number::Eps));
    let floored = select(is_floored(moments), eps, variance);
    let variance = select(flag(Size::EpsIsFloor), floored, variance + eps);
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

/// A parameter's value in a sample's row of a scale, a shift or a gate.
#[cube]
pub fn in_row<T: CubePrimitive>(
    #[comptime] role: Role,
    sample: u32,
    index: usize,
    #[comptime] v: Variant,
) -> T {
    load::<T>(role, sample as usize * pitch(role) + index, v)
}

/// A scale, a shift or a gate at one vector.
#[cube]
pub fn modulation(#[comptime] role: Role, site: &Site, #[comptime] v: Variant) -> Values {
    if comptime![v.has_as(role, Form::Tensor)] {
        read(role, site, v)
    } else {
        in_row::<Values>(role, site.sample, site.parameter, v)
    }
}

/// A channel's weight and bias, with its noise, before any scale and shift.
#[cube]
pub fn own_parameters(channel: u32, #[comptime] v: Variant) -> (Real, Real) {
    let mut weight = parameter::<Real>(Role::Weight, channel as usize, 1.0, v);
    let mut bias = parameter::<Real>(Role::Bias, channel as usize, 0.0, v);
    if comptime![v.offsets_weight] {
        weight = kept::<Real>(weight + number(Number::OffsetHigh), v) + number(Number::OffsetLow);
    }
    if comptime![v.noise] {
        let (gain, shift) = noise(channel, v);
        bias = fma(weight, shift, bias);
        weight *= gain;
    }
    (weight, bias)
}

/// What multiplies a slot's `xh`, and what is then added. Layer and RMS norm have theirs elsewhere.
#[cube]
pub fn slot_parameters(sample: u32, channel: u32, #[comptime] v: Variant) -> (Real, Real) {
    if comptime![v.focus == Focus::Both] {
        let own = own_parameters(channel, v);
        let mut weight = own.0;
        let mut bias = own.1;
        if comptime![v.has(Role::Scale)] {
            let gain = in_row::<Real>(Role::Scale, sample, channel as usize, v) + real(1.0);
            weight *= gain;
            bias = fma(bias, gain, real(0.0));
        }
        if comptime![v.has(Role::Shift)] {
            bias = kept::<Real>(bias, v) + in_row::<Real>(Role::Shift, sample, channel as usize, v);
        }
        (weight, bias)
    } else {
        (real(1.0), real(0.0))
    }
}

/// Puts a slot's coefficients in the table, for its team. `means` are those of `weight * g`, and of
/// that times `xh`.
#[cube]
pub fn put_coefficients(
    table: &mut Shared<[Four]>,
    slot: &Slot,
    moments: Four,
    means: Four,
    #[comptime] v: Variant,
) {
    let (scale, shift) = if comptime![v.source == Source::Nothing] {
        (real(1.0), real(0.0))
    } else {
        whitening(moments, v)
    };
    let (mean, dx_slope, dx_offset) =
        (moments.extract(1usize), -means.extract(1usize), -means.extract(0usize));
    let (first, second) = (UNIT_POS_X as usize, (UNIT_POS_X + slots_in_cube(v)) as usize);
    if comptime![v.focus == Focus::Both] {
        let (weight, bias) = slot_parameters(slot.sample, slot.channel, v);
        let slope = parameter::<Real>(Role::Slopes, slot.channel as usize, 0.0, v);
        table[first] = four(mean, weight * scale, fma(weight, shift, bias), slope);
        table[second] = four(scale, shift, dx_slope * scale, fma(dx_slope, shift, dx_offset));
    } else {
        table[first] = four(mean, real(0.0), real(0.0), real(0.0));
        table[second] = four(scale, shift, dx_slope, dx_offset);
    }
    if comptime![v.has(Role::Factors)] {
        if slot.leads {
            let (at, row) = (slot.statistic as usize, size(Size::Statistics));
            store::<Real>(Role::Factors, at, mean, v);
            store::<Real>(Role::Factors, at + row, scale, v);
            store::<Real>(Role::Factors, at + 2 * row, shift, v);
            store::<Real>(Role::Factors, at + 3 * row, dx_slope, v);
            store::<Real>(Role::Factors, at + 4 * row, dx_offset, v);
        }
    }
}

/// `z = distance * weight + bias` and `dx = weight * g + scale * (dx_slope * distance + dx_offset)`,
/// where the distance is `x - mean`. In layer and RMS norm it is `xh`, and the scale multiplies all
/// of `dx`.
#[derive(CubeType, Clone, Copy)]
pub struct Coefficients {
    pub mean: Values,
    pub weight: Values,
    pub bias: Values,
    pub slope: Values,
    pub scale: Values,
    pub shift: Values,
    pub dx_slope: Values,
    pub dx_offset: Values,
}

#[cube]
fn of_slots(
    table: &Shared<[Four]>,
    at: u32,
    #[comptime] part: usize,
    #[comptime] v: Variant,
) -> Values {
    let mut values = Values::new(table[at as usize].extract(part));
    #[unroll]
    for lane in 1..comptime![v.lanes()] {
        let index = at as usize + lane * small(Size::Teams) as usize;
        values.insert(lane, table[index].extract(part));
    }
    values
}

/// What the team's slots have put in the table.
#[cube]
pub fn team_coefficients(
    table: &Shared<[Four]>,
    team: u32,
    #[comptime] v: Variant,
) -> Coefficients {
    let second = team + slots_in_cube(v);
    Coefficients {
        mean: of_slots(table, team, 0usize, v),
        weight: of_slots(table, team, 1usize, v),
        bias: of_slots(table, team, 2usize, v),
        slope: of_slots(table, team, 3usize, v),
        scale: of_slots(table, second, 0usize, v),
        shift: of_slots(table, second, 1usize, v),
        dx_slope: of_slots(table, second, 2usize, v),
        dx_offset: of_slots(table, second, 3usize, v),
    }
}

/// One of a vector's coefficients: its team's, unless the statistics change within a unit.
#[cube]
fn factor(site: &Site, team: Values, #[comptime] row: usize, #[comptime] v: Variant) -> Values {
    if comptime![v.focus == Focus::Parameter] {
        let mut at = site.row as u32;
        if comptime![v.walk == Walk::Planes] {
            at = at * small(Size::Plane) + site.position;
        }
        let pitch = size(Size::Statistics) / comptime![v.count(Role::Factors)];
        load::<Values>(Role::Factors, row * pitch + at as usize, v)
    } else {
        team
    }
}

#[cube]
pub fn site_coefficients(site: &Site, team: &Coefficients, #[comptime] v: Variant) -> Coefficients {
    Coefficients {
        mean: factor(site, team.mean, 0usize, v),
        weight: team.weight,
        bias: team.bias,
        slope: team.slope,
        scale: factor(site, team.scale, 1usize, v),
        shift: factor(site, team.shift, 2usize, v),
        dx_slope: factor(site, team.dx_slope, 3usize, v),
        dx_offset: factor(site, team.dx_offset, 4usize, v),
    }
}

/// What is normalised: x, or after an add, the total as it is stored.
#[cube]
pub fn input(site: &Site, #[comptime] v: Variant) -> Values {
    let x = read(Role::X, site, v);
    if comptime![v.job != Job::Forward || !v.has(Role::Branch)] {
        x
    } else if comptime![v.has(Role::Gate)] {
        let gate = modulation(Role::Gate, site, v);
        as_stored(Role::Total, fma(gate, read(Role::Branch, site, v), x), v)
    } else {
        as_stored(Role::Total, x + read(Role::Branch, site, v), v)
    }
}

/// The forward pass at one vector, up to the activation.
#[derive(CubeType, Clone, Copy)]
pub struct Point {
    pub input: Values,
    pub distance: Values,
    /// After the weight and the bias.
    pub affine: Values,
    pub z: Values,
    pub weight: Values,
    /// One more than the scale of a layer or RMS norm.
    pub gain: Values,
    pub slope: Values,
}

#[cube]
pub fn point(site: &Site, unit: &Coefficients, #[comptime] v: Variant) -> Point {
    point_of(input(site, v), site, unit, v)
}

/// The same from an input that has been read.
#[cube]
pub fn point_of(input: Values, site: &Site, unit: &Coefficients, #[comptime] v: Variant) -> Point {
    let mut distance = input;
    if comptime![v.centred] {
        distance = rounded::<Real, Width>(input - unit.mean, v);
    }
    let mut weight = unit.weight;
    let mut bias = unit.bias;
    let mut slope = unit.slope;
    if comptime![v.focus != Focus::Both] {
        distance =
            fma(distance, unit.scale, if comptime![v.centred] { unit.shift } else { splat(0.0) });
        weight = parameter::<Values>(Role::Weight, site.parameter, 1.0, v);
        bias = parameter::<Values>(Role::Bias, site.parameter, 0.0, v);
        slope = parameter::<Values>(Role::Slopes, site.parameter, 0.0, v);
        if comptime![v.offsets_weight] {
            weight = rounded::<Real, Width>(weight + Values::new(number(Number::OffsetHigh)), v);
            weight += Values::new(number(Number::OffsetLow));
        }
    }
    let affine = fma(distance, weight, bias);
    let mut gain = splat(1.0);
    let mut z = affine;
    if comptime![v.focus != Focus::Both && (v.has(Role::Scale) || v.has(Role::Shift))] {
        let mut shift = splat(0.0);
        if comptime![v.has(Role::Scale)] {
            gain = rounded::<Real, Width>(gain + modulation(Role::Scale, site, v), v);
        }
        if comptime![v.has(Role::Shift)] {
            shift = modulation(Role::Shift, site, v);
        }
        z = fma(affine, gain, shift);
    }
    if comptime![v.has(Role::Residual)] {
        z += read(Role::Residual, site, v);
    }
    Point { input, distance, affine, z, weight, gain, slope }
}
