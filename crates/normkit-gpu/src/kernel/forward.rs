//! The forward sweep: measure a unit, normalise it, or both while it is in cache.

use cubecl::prelude::*;

use super::access::*;
use super::activation::{activate, on_second_slope};
use super::coefficients::{Coefficients, point, put_coefficients, team_coefficients};
use super::moments::{measure, nan_unless_finite};
use super::ragged::{cleared, is_due, live_lanes};
use super::running::{contribution, track};
use super::summary::summary_moments;
use super::team::*;
use super::unit::*;
use super::{Form, Role, Size, Source, Variant};

#[cube]
pub fn forward(#[comptime] v: Variant) {
    let mut table = new_table(v);
    let thread = this_thread(comptime![v.walks_down()]);
    let unit = locate(thread.team, thread.in_team, v);
    let mut found = Four::new(real(0.0));
    if comptime![v.has(Role::Partials)] {
        if flag(Size::Reduces) {
            measure(&mut table, &thread, &unit, v);
            found = reduce(&mut table, v);
        }
    }
    if UNIT_POS_X < slots_in_cube(v) {
        let slot = own_slot(v);
        if comptime![v.has(Role::Partials)] {
            if slot.exists && flag(Size::WritesPartials) {
                store::<Four>(Role::Partials, slot.partial, found, v);
            }
        }
        if slot.exists && flag(Size::Applies) {
            let moments = normalizer(&slot, found, v);
            put_coefficients(&mut table, &slot, moments, Four::new(real(0.0)), v);
        }
    }
    if comptime![v.has(Role::Output)] {
        if flag(Size::Applies) {
            if comptime![v.has(Role::KeptBias)] {
                keep_bias(v);
            }
            sync_cube();
            apply(&thread, &unit, &team_coefficients(&table, thread.team, v), v);
        }
    }
}

#[cube]
fn keep_bias(#[comptime] v: Variant) {
    let threads = comptime![Variant::THREADS as usize];
    let mut index = cube_number() as usize * threads + UNIT_POS_X as usize;
    while index < size(Size::KeptBias) {
        if comptime![v.has_as(Role::Bias, Form::Vectors)] {
            store::<Values>(Role::KeptBias, index, load::<Values>(Role::Bias, index, v), v);
        } else {
            store::<Real>(Role::KeptBias, index, load::<Real>(Role::Bias, index, v), v);
        }
        index += CUBE_COUNT_X as usize * CUBE_COUNT_Y as usize * threads;
    }
}

/// Saves a whole statistic, and tracks it.
#[cube]
pub fn complete(statistic: u32, moments: Four, #[comptime] v: Variant) {
    if flag(Size::Saves) {
        store::<Four>(Role::Statistics, statistic as usize, moments, v);
    }
    if comptime![v.has(Role::Variance)] {
        if flag(Size::Tracks) {
            track(statistic, contribution(moments), v);
        }
    }
}

/// The moments that a slot is normalised by.
#[cube]
fn normalizer(slot: &Slot, found: Four, #[comptime] v: Variant) -> Four {
    let statistic = slot.statistic as usize;
    let mut moments = nan_unless_finite(found);
    if comptime![v.source == Source::Own] {
        if flag(Size::Completes) {
            complete(slot.statistic, moments, v);
        } else {
            moments = load::<Four>(Role::Statistics, statistic, v);
        }
    } else if comptime![v.source != Source::Nothing] {
        moments = match comptime![v.source] {
            Source::Measured => nan_unless_finite(load::<Four>(Role::Measured, statistic, v)),
            Source::Summary => summary_moments(statistic, v),
            _ => given_moments(statistic, v),
        };
        if comptime![v.has(Role::Statistics)] {
            if slot.leads && flag(Size::Saves) {
                store::<Four>(Role::Statistics, statistic, moments, v);
            }
        }
    }
    moments
}

#[cube]
fn given_moments(channel: usize, #[comptime] v: Variant) -> Four {
    let mut mean = constant::<Wide>(0.0);
    if comptime![v.centred] {
        mean = load::<Wide>(Role::Mean, channel, v);
    }
    let high = Real::cast_from(mean);
    let low =
        select(is_finite::<Real>(high), Real::cast_from(mean - Wide::cast_from(high)), real(0.0));
    four(real(1.0), high, low, load::<Real>(Role::Variance, channel, v))
}

/// A vector with 1, 2, 4 and so on.
#[cube]
pub fn lane_bits(#[comptime] v: Variant) -> Vector<u32, Width> {
    let mut bits = Vector::<u32, Width>::new(1u32);
    #[unroll]
    for lane in 1..comptime![v.width] {
        bits.insert(lane, comptime![1u32 << lane]);
    }
    bits
}

#[cube]
fn apply(thread: &Thread, unit: &Unit, coefficients: &Coefficients, #[comptime] v: Variant) {
    let mut index = thread.member;
    while index < unit.count {
        let mut outputs = Sequence::<Values>::new();
        let mut signs = Sequence::<Flags>::new();
        let mut totals = Sequence::<Values>::new();
        #[unroll]
        for step in 0..comptime![v.depth] {
            let site = site_of(unit, index, step, true, v).0;
            let point = point(&site, coefficients, v);
            outputs.push(cleared(live_lanes(&site, true, v), activate(point.z, point.slope, v), v));
            signs.push(on_second_slope(point.z, v));
            totals.push(point.input);
        }
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let site = site_of(unit, index, comptime![step as u32], true, v).0;
            if comptime![v.has(Role::Total)] {
                write(Role::Total, &site, totals[step], v);
            }
            if comptime![v.has(Role::Shows)] {
                if is_due(&site) {
                    emit(&site, outputs[step], signs[step], v);
                }
            } else {
                emit(&site, outputs[step], signs[step], v);
            }
        }
        index += small(Size::Members) * comptime![v.depth];
    }
}

#[cube]
fn emit(site: &Site, y: Values, signs: Flags, #[comptime] v: Variant) {
    write(Role::Output, site, y, v);
    if comptime![v.has(Role::Signs)] {
        let byte = select_many(signs, lane_bits(v), Vector::new(0u32)).vector_sum();
        store_byte(Role::Signs, index_of(site, size(Size::Columns)), byte, v);
    }
}
