//! The backward pass of layer and RMS norm in one sweep, for statistics that fit a team's registers.
//!
//! A cube takes a *band*: round after round of units, each a whole statistic. A thread meets the
//! same parameters in every round, so it keeps their sums, its *tallies*, until the band ends.

use cubecl::prelude::*;

use super::access::*;
use super::activation::slope_gradient;
use super::backward::{inner_gradient, means};
use super::coefficients::*;
use super::team::*;
use super::unit::*;
use super::{Form, Role, Size, Variant};

/// The sums for one of a thread's vectors: of `g`, of `g * xh`, for the slope, and for the gate.
const PLAIN: usize = 0;
const WEIGHTED: usize = 1;
const SLOPED: usize = 2;
const GATED: usize = 3;

#[cube]
pub fn band(#[comptime] v: Variant) {
    let mut table = new_table(v);
    let thread = this_thread(comptime![v.walks_down()]);
    let (run, part) = divide(cube_number(), Size::SampleTiles);
    let exists = cube_number() < small(Size::Tiles);
    let end = select(exists, (run + 1) * small(Size::TileRows), 0);
    let mut tallies = Array::<Tally>::new(comptime![4 * v.depth as usize]);
    #[unroll]
    for index in 0..comptime![4 * v.depth as usize] {
        tallies[index] = Tally::new(real(0.0));
    }
    let mut first = run * small(Size::TileRows) + part * small(Size::Teams);
    while first < end {
        round(&mut table, &mut tallies, &thread, first, end, v);
        first += small(Size::SampleTiles) * small(Size::Teams);
    }
    #[unroll]
    for part in 0..4usize {
        if comptime![v.tallies[part]] {
            write_tallies(&mut table, &tallies, &thread, exists, part, v);
        }
    }
}

/// Adds the products lane by lane, or with `pools` all to one sum.
#[cube]
fn add_products<N: cubecl::prelude::Size>(
    sum: Vector<Real, N>,
    a: Values,
    b: Values,
    #[comptime] pools: bool,
    #[comptime] v: Variant,
) -> Vector<Real, N> {
    if comptime![pools] {
        let mut dot = a.extract(0usize) * b.extract(0usize);
        #[unroll]
        for lane in 1..comptime![v.width] {
            dot = fma(a.extract(lane), b.extract(lane), dot);
        }
        sum + Vector::new(dot)
    } else {
        fma(Vector::cast_from(a), Vector::cast_from(b), sum)
    }
}

#[cube]
fn tally(
    tallies: &mut Array<Tally>,
    #[comptime] step: usize,
    #[comptime] part: usize,
    a: Values,
    b: Values,
    #[comptime] v: Variant,
) {
    if comptime![v.tallies[part]] {
        let at = comptime![4 * step + part];
        tallies[at] = add_products::<Spread>(tallies[at], a, b, comptime![v.walks_down()], v);
    }
}

#[cube]
fn write_tensor(#[comptime] role: Role, site: &Site, values: Values, #[comptime] v: Variant) {
    if comptime![v.has_as(role, Form::Tensor)] {
        write(role, site, values, v);
    }
}

/// The units from `first` on, one for each team. Past `end`, the last stands in and writes nothing.
#[cube]
fn round(
    table: &mut Shared<[Four]>,
    tallies: &mut Array<Tally>,
    thread: &Thread,
    first: u32,
    end: u32,
    #[comptime] v: Variant,
) {
    let unit = whole_unit(min(first + thread.team, end - 1), v);
    let is_busy = thread.in_team && first + thread.team < end;
    let member = min(thread.member, small(Size::Members) - 1);
    let mut sites = Sequence::<Site>::new();
    let mut counts = Sequence::<bool>::new();
    let mut inputs = Sequence::<Values>::new();
    let mut dys = Sequence::<Values>::new();
    #[unroll]
    for step in 0..comptime![v.depth] {
        let (site, exists) = site_of(&unit, member, step, false, v);
        inputs.push(input(&site, v));
        dys.push(read(Role::Dy, &site, v));
        counts.push(is_busy && exists);
        sites.push(site);
    }

    let (lane, team) = divide(UNIT_POS_X, Size::Teams);
    let has_slot = UNIT_POS_X < slots_in_cube(v);
    // A slot's scale and shift, and what turns its two sums into means.
    let mut factors = Four::new(real(0.0));
    let second = (UNIT_POS_X + slots_in_cube(v)) as usize;
    if has_slot {
        let statistic = min(first + team, end - 1) * comptime![v.lanes() as u32] + lane;
        let moments = load::<Four>(Role::Statistics, statistic as usize, v);
        let ((scale, shift), shares) =
            (whitening(moments, v), means(Four::new(real(1.0)), moments, v));
        factors = four(scale, shift, shares.extract(1usize), shares.extract(0usize));
        if comptime![v.centred] {
            table[UNIT_POS_X as usize] = Four::new(moments.extract(1usize));
        }
        table[second] = factors;
    }
    sync_cube();
    let known = team_coefficients(&*table, thread.team, v);

    let mut plain = Pooled::new(real(0.0));
    let mut weighted = Pooled::new(real(0.0));
    let mut inner = Sequence::<Values>::new();
    let mut distances = Sequence::<Values>::new();
    #[unroll]
    for step in 0..comptime![v.depth as usize] {
        let site = sites.index(step);
        let point = point_of(inputs[step], site, &known, v);
        let g = inner_gradient(site, &point, dys[step], v);
        // CubeCL would fuse a plain product with later sums, and so hold its factors too.
        let held = fma(g * point.gain, point.weight, splat(0.0));
        if counts[step] {
            let (summed, one) =
                (if comptime![v.scales_sums] { g * point.gain } else { g }, splat(1.0));
            tally(tallies, step, PLAIN, summed, one, v);
            tally(tallies, step, WEIGHTED, summed, point.distance, v);
            tally(tallies, step, SLOPED, slope_gradient(point.z, dys[step]), one, v);
            let pools = comptime![!v.walks_down()];
            if comptime![v.centred] {
                plain = add_products::<Lanes>(plain, held, one, pools, v);
            }
            weighted = add_products::<Lanes>(weighted, held, point.distance, pools, v);
            write_tensor(Role::Dresidual, site, g, v);
            write_tensor(Role::Dscale, site, g * point.affine, v);
            write_tensor(Role::Dshift, site, g, v);
        }
        inner.push(held);
        distances.push(point.distance);
    }
    sync_cube();

    if comptime![v.is_live()] {
        #[unroll]
        for lane in 0..comptime![v.lanes()] {
            let partial = four(plain.extract(lane), weighted.extract(lane), real(0.0), real(0.0));
            put_partial(table, thread, comptime![lane as u32], partial, v);
        }
        let totals = reduce(table, v);
        if has_slot {
            let share = factors.extract(2usize);
            let dx_slope = select(share == real(0.0), share, -totals.extract(1usize) * share);
            let dx_offset = -totals.extract(0usize) * factors.extract(3usize);
            table[second] = four(factors.extract(0usize), real(0.0), dx_slope, dx_offset);
        }
        sync_cube();
        let all = team_coefficients(&*table, thread.team, v);
        sync_cube();
        apply(tallies, &sites, &counts, &inner, &distances, &all, v);
    }
}

/// Writes the gradients that pass through the statistics. `inner` is `weight * g`.
#[cube]
fn apply(
    tallies: &mut Array<Tally>,
    sites: &Sequence<Site>,
    counts: &Sequence<bool>,
    inner: &Sequence<Values>,
    distances: &Sequence<Values>,
    all: &Coefficients,
    #[comptime] v: Variant,
) {
    let mut dxs = Sequence::<Values>::new();
    let mut branches = Sequence::<Values>::new();
    #[unroll]
    for step in 0..comptime![v.depth as usize] {
        let site = sites.index(step);
        let centred = if comptime![v.centred] { inner[step] + all.dx_offset } else { inner[step] };
        let whitened = fma(all.dx_slope, distances[step], centred);
        if comptime![v.has(Role::Dtotal)] {
            dxs.push(fma(all.scale, whitened, read(Role::Dtotal, site, v)));
        } else {
            dxs.push(all.scale * whitened);
        }
        if comptime![v.tallies[GATED] || v.has_as(Role::Dgate, Form::Tensor)] {
            branches.push(read(Role::Branch, site, v));
        } else {
            branches.push(splat(0.0));
        }
    }
    #[unroll]
    for step in 0..comptime![v.depth as usize] {
        let (site, dx) = (sites.index(step), dxs[step]);
        if counts[step] {
            tally(tallies, step, GATED, dx, branches[step], v);
            write_tensor(Role::Output, site, dx, v);
            write_tensor(Role::Dgate, site, dx * branches[step], v);
            if comptime![v.has(Role::Gate)] {
                write_tensor(Role::Dbranch, site, dx * modulation(Role::Gate, site, v), v);
            } else {
                write_tensor(Role::Dbranch, site, dx, v);
            }
        }
    }
}

/// Adds up one part of the teams' tallies, into a row of partials.
#[cube]
fn write_tallies(
    table: &mut Shared<[Four]>,
    tallies: &Array<Tally>,
    thread: &Thread,
    band_exists: bool,
    #[comptime] part: usize,
    #[comptime] v: Variant,
) {
    let (members, spread) = (small(Size::Members), comptime![v.width / v.lanes()]);
    let count = comptime![v.depth as usize * spread];
    let slots = members * comptime![count.div_ceil(4) as u32];
    if thread.in_team {
        #[unroll]
        for entry in 0..comptime![count.div_ceil(4)] {
            let mut sums = Four::new(real(0.0));
            #[unroll]
            for at in comptime![4 * entry]..comptime![count.min(4 * entry + 4)] {
                let tally = tallies[comptime![4 * (at / spread) + part]];
                sums.insert(comptime![at % 4], tally.extract(comptime![at % spread]));
            }
            let at = thread.team * slots + comptime![entry as u32] * members + thread.member;
            table[at as usize] = sums;
        }
    }
    fold(table, slots, small(Size::Teams), v);
    let vectors = size(Size::Slots) / spread;
    #[unroll]
    for step in 0..comptime![v.depth as usize] {
        let vector = (UNIT_POS_X + comptime![step as u32] * members) as usize;
        if band_exists && UNIT_POS_X < members && vector < vectors {
            let mut sums = Tally::new(real(0.0));
            #[unroll]
            for lane in 0..spread {
                let at = comptime![step * spread + lane];
                let entry = table[(comptime![at as u32 / 4] * members + UNIT_POS_X) as usize];
                sums.insert(lane, entry.extract(comptime![at % 4]));
            }
            let row = tally_row(cube_number(), part, v);
            store::<Tally>(Role::Partials, row * vectors + vector, sums, v);
        }
    }
    sync_cube();
}

/// Each band leaves a row of partials for each sum that it keeps.
#[cube]
fn tally_row(band: u32, #[comptime] part: usize, #[comptime] v: Variant) -> usize {
    band as usize * comptime![v.tallies_before(4)] + comptime![v.tallies_before(part)]
}

/// A parameter's sums in one band.
#[cube]
pub fn tallied(band: u32, parameter: usize, #[comptime] v: Variant) -> Four {
    let mut sums = Four::new(real(0.0));
    #[unroll]
    for part in 0..4usize {
        if comptime![v.tallies[part]] {
            let at = tally_row(band, part, v) * size(Size::Slots) + parameter;
            sums.insert(part, load::<Real>(Role::Partials, at, v));
        }
    }
    sums
}
