//! The backward sweep: sum a unit's gradients, write the input's, or both while it is in cache.

use cubecl::prelude::*;

use super::access::*;
use super::activation::{gradient, linear_gradient, slope_gradient};
use super::coefficients::*;
use super::forward::lane_bits;
use super::ragged::{cleared, live_lanes, only};
use super::team::*;
use super::unit::*;
use super::{Focus, Form, Role, Size, Source, Variant};

/// The gradients that a sweep writes if they are tensors like x, in the order of `apply`.
const WRITTEN: [Role; 6] =
    [Role::Output, Role::Dresidual, Role::Dbranch, Role::Dscale, Role::Dshift, Role::Dgate];

#[cube]
pub fn backward(#[comptime] v: Variant) {
    let mut table = new_table(v);
    let thread = this_thread(comptime![v.walks_down()]);
    let unit = locate(thread.team, thread.in_team, v);
    let has_slot = UNIT_POS_X < slots_in_cube(v);
    if comptime![v.focus != Focus::Parameter] {
        if has_slot {
            let slot = own_slot(v);
            if slot.exists {
                let moments = saved(slot.statistic, v);
                put_coefficients(&mut table, &slot, moments, known_means(&slot, moments, v), v);
            }
        }
        sync_cube();
    }
    if comptime![v.has(Role::Partials)] {
        if flag(Size::Reduces) {
            let sums = sum(&thread, &unit, &team_coefficients(&table, thread.team, v), v);
            sync_cube();
            #[unroll]
            for lane in 0..comptime![v.lanes()] {
                let partial = four(
                    sums.plain.extract(lane),
                    sums.weighted.extract(lane),
                    sums.sloped.extract(lane),
                    sums.gated.extract(lane),
                );
                put_partial(&mut table, &thread, comptime![lane as u32], partial, v);
            }
            let totals = reduce(&mut table, v);
            if has_slot {
                let slot = own_slot(v);
                if slot.exists {
                    pass_on(&mut table, &slot, totals, v);
                }
            }
            sync_cube();
        }
    }
    if comptime![WRITTEN.iter().any(|&role| v.has_as(role, Form::Tensor))] {
        if flag(Size::Applies) {
            apply(&thread, &unit, &team_coefficients(&table, thread.team, v), v);
        }
    }
}

#[cube]
fn saved(statistic: u32, #[comptime] v: Variant) -> Four {
    if comptime![v.source == Source::Nothing] {
        Four::new(real(0.0))
    } else {
        load::<Four>(Role::Statistics, statistic as usize, v)
    }
}

#[cube]
fn known_means(slot: &Slot, moments: Four, #[comptime] v: Variant) -> Four {
    let mut known = Four::new(real(0.0));
    if comptime![v.has(Role::Sums)] {
        if !flag(Size::Reduces) {
            let at = slot.statistic as usize;
            let mut sums = Four::new(load::<Real>(Role::Sums, at, v));
            sums.insert(1usize, load::<Real>(Role::Sums, size(Size::Statistics) + at, v));
            known = means(sums, moments, v);
        }
    }
    known
}

/// The means of a statistic's sums of `weight * g`, and of that times `xh`.
#[cube]
pub fn means(sums: Four, moments: Four, #[comptime] v: Variant) -> Four {
    let count = max(moments.extract(0usize), real(1.0));
    let divisor = select(flag(Size::Unbiased), max(count - real(1.0), real(1.0)), count);
    let plain = if comptime![v.centred] { sums.extract(0usize) / count } else { real(0.0) };
    let weighted = select(is_floored(moments), real(0.0), sums.extract(1usize) / divisor);
    four(plain, weighted, real(0.0), real(0.0))
}

/// Writes a parameter's gradients from its sums of `g`, of `g * xh`, and for its slope.
#[cube]
pub fn write_gradients(parameter: u32, sums: Four, #[comptime] v: Variant) {
    let index = parameter as usize;
    if comptime![v.has(Role::Dbias)] {
        store::<Real>(Role::Dbias, index, sums.extract(0usize), v);
    }
    if comptime![v.has(Role::Dweight)] {
        let mut dweight = sums.extract(1usize);
        if comptime![v.noise] {
            let (gain, shift) = noise(parameter, v);
            dweight = fma(gain, dweight, shift * sums.extract(0usize));
        }
        store::<Real>(Role::Dweight, index, dweight, v);
    }
    if comptime![v.has(Role::Dslopes)] {
        store::<Real>(Role::Dslopes, index, sums.extract(2usize), v);
    }
}

/// Passes a slot's totals on, and puts its coefficients in the table again.
#[cube]
fn pass_on(table: &mut Shared<[Four]>, slot: &Slot, totals: Four, #[comptime] v: Variant) {
    let mut sums = totals;
    if comptime![v.focus != Focus::Parameter] {
        let moments = saved(slot.statistic, v);
        if comptime![v.focus == Focus::Both && v.source != Source::Nothing] {
            // The sweep summed `g * (x - mean)`; this makes it `g * xh`.
            let (scale, shift) = whitening(moments, v);
            sums.insert(1usize, fma(totals.extract(1usize), scale, totals.extract(0usize) * shift));
        }
        let weighted = sums * Four::new(slot_parameters(slot.sample, slot.channel, v).0);
        put_coefficients(table, slot, moments, means(weighted, moments, v), v);
    }
    if flag(Size::WritesPartials) {
        store::<Four>(Role::Partials, slot.partial, sums, v);
    }
    if flag(Size::WritesGradients) {
        write_gradients(slot.channel, sums, v);
    }
}

/// `dy` times the activation's slope.
#[cube]
pub fn inner_gradient(site: &Site, point: &Point, dy: Values, #[comptime] v: Variant) -> Values {
    if comptime![v.has(Role::Signs)] {
        let (vector, shift) = (index_of(site, size(Size::Columns)), small(Size::SignShift));
        let skipped = (vector as u32 & ((1u32 << shift) - 1)) * comptime![v.width as u32];
        let byte = load_byte(Role::Signs, vector >> shift as usize, v) >> skipped;
        linear_gradient((Vector::new(byte) & lane_bits(v)).not_equal(&Vector::new(0u32)), dy, v)
    } else {
        gradient(point.z, point.slope, dy, v)
    }
}

/// The gradient of what was normalised, with that of a total's other uses.
#[cube]
fn input_gradient(
    site: &Site,
    point: &Point,
    g: Values,
    coefficients: &Coefficients,
    #[comptime] v: Variant,
) -> Values {
    let through_statistics = fma(coefficients.dx_slope, point.distance, coefficients.dx_offset);
    if comptime![v.focus != Focus::Both] {
        let inner = fma(point.weight, g * point.gain, through_statistics);
        if comptime![v.has(Role::Dtotal)] {
            fma(coefficients.scale, inner, read(Role::Dtotal, site, v))
        } else {
            coefficients.scale * inner
        }
    } else if comptime![v.is_live()] {
        fma(coefficients.scale, through_statistics, point.weight * g)
    } else {
        point.weight * g
    }
}

/// One thread's sums: of `g`, of `g` times the distance, for the slope, and for the gate.
#[derive(CubeType, Clone, Copy)]
struct Sums {
    plain: Pooled,
    weighted: Pooled,
    sloped: Pooled,
    gated: Pooled,
}

#[cube]
fn sum(thread: &Thread, unit: &Unit, team: &Coefficients, #[comptime] v: Variant) -> Sums {
    let mut plain = Pooled::new(real(0.0));
    let mut weighted = plain;
    let mut sloped = plain;
    let mut gated = plain;
    let mut index = thread.member;
    while index < unit.count {
        // Each batch has sums of its own, which keeps the chains of additions short.
        let mut batch_plain = splat(0.0);
        let mut batch_weighted = splat(0.0);
        let mut batch_sloped = splat(0.0);
        let mut batch_gated = splat(0.0);
        #[unroll]
        for step in 0..comptime![v.depth] {
            let (site, exists) = site_of(unit, index, step, false, v);
            let live = live_lanes(&site, exists, v);
            let coefficients = site_coefficients(&site, team, v);
            let (point, dy) = (point(&site, &coefficients, v), read(Role::Dy, &site, v));
            let mut g = inner_gradient(&site, &point, dy, v);
            if comptime![v.sums_gate] {
                let dx = input_gradient(&site, &point, g, &coefficients, v);
                batch_gated += only(live, dx * read(Role::Branch, &site, v));
            }
            if comptime![v.focus == Focus::Statistic] {
                g = g * point.gain * point.weight;
            } else if comptime![v.scales_sums] {
                g *= point.gain;
            }
            g = only(live, g);
            batch_plain += g;
            batch_weighted = fma(g, only(live, point.distance), batch_weighted);
            if comptime![v.has(Role::Slopes) && v.focus != Focus::Statistic] {
                batch_sloped += only(live, slope_gradient(point.z, dy));
            }
        }
        plain += pool(batch_plain, v);
        weighted += pool(batch_weighted, v);
        if comptime![v.has(Role::Slopes)] {
            sloped += pool(batch_sloped, v);
        }
        if comptime![v.sums_gate] {
            gated += pool(batch_gated, v);
        }
        index += small(Size::Members) * comptime![v.depth];
    }
    Sums { plain, weighted, sloped, gated }
}

#[cube]
fn apply(thread: &Thread, unit: &Unit, coefficients: &Coefficients, #[comptime] v: Variant) {
    let mut index = thread.member;
    while index < unit.count {
        let mut results = Sequence::<Values>::new();
        #[unroll]
        for step in 0..comptime![v.depth] {
            let site = site_of(unit, index, step, true, v).0;
            let (live, point) = (live_lanes(&site, true, v), point(&site, coefficients, v));
            let g = inner_gradient(&site, &point, read(Role::Dy, &site, v), v);
            let dx = input_gradient(&site, &point, g, coefficients, v);
            let mut dbranch = dx;
            if comptime![v.has(Role::Gate)] {
                dbranch *= modulation(Role::Gate, &site, v);
            }
            let mut dgate = dx;
            if comptime![v.has_as(Role::Dgate, Form::Tensor)] {
                dgate *= read(Role::Branch, &site, v);
            }
            results.push(cleared(live, dx, v));
            results.push(cleared(live, g, v));
            results.push(dbranch);
            results.push(g * point.affine);
            results.push(g);
            results.push(dgate);
        }
        #[unroll]
        for step in 0..comptime![v.depth as usize] {
            let site = site_of(unit, index, comptime![step as u32], true, v).0;
            #[unroll]
            for which in 0..comptime![WRITTEN.len()] {
                if comptime![v.has_as(WRITTEN[which], Form::Tensor)] {
                    let result = results[comptime![step * WRITTEN.len() + which]];
                    write(comptime![WRITTEN[which]], &site, result, v);
                }
            }
        }
        index += small(Size::Members) * comptime![v.depth];
    }
}
