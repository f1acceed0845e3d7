//! Combining the partials of a statistic or a parameter, with a team for each.

use cubecl::prelude::*;

use super::access::*;
use super::backward::write_gradients;
use super::band::tallied;
use super::coefficients::{in_row, own_parameters, slot_parameters};
use super::forward::complete;
use super::moments::nan_unless_finite;
use super::running::*;
use super::summary::summarize;
use super::team::*;
use super::unit::{first_tile, pitch};
use super::{Focus, Job, Number, Role, Size, Source, Variant};

/// Batches that a thread combines apart from its total, which keeps rounding errors from piling up.
const RUN: u32 = 16;

/// The entries that one team combines.
#[derive(CubeType, Clone, Copy)]
struct Share {
    sample: u32,
    group: u32,
    first_table: u32,
    count: u32,
}

#[cube]
fn share_of(number: u32, #[comptime] v: Variant) -> Share {
    if comptime![matches!(v.job, Job::Track | Job::Average)] {
        let none = 0u32.runtime();
        Share { sample: none, group: number, first_table: none, count: small(Size::Samples) }
    } else if comptime![v.focus == Focus::Parameter] {
        let none = 0u32.runtime();
        let count = small(Size::Tiles) * small(Size::Windows) * small(Size::Repeats);
        Share { sample: none, group: number, first_table: none, count }
    } else {
        let (sample, group) = divide(number, Size::Groups);
        let end = min(first_tile(sample + 1, v), small(Size::Tiles));
        let (first, windows) = (min(first_tile(sample, v), end), small(Size::Windows));
        let count = (end - first) * windows * small(Size::GroupSlots);
        Share { sample, group, first_table: first * windows, count }
    }
}

/// An entry's table within its share, its channel, and which of that channel's slots it is.
#[cube]
fn place(share: &Share, index: u32, #[comptime] v: Variant) -> (u32, u32, u32) {
    if comptime![v.focus == Focus::Parameter] {
        let (table, repeat) = divide(index, Size::Repeats);
        (table, share.group, repeat)
    } else {
        let (table, within) = divide(index, Size::GroupSlots);
        let (member, repeat) = divide(within, Size::Repeats);
        let channel = select(
            flag(Size::StridedGroups),
            member * small(Size::Groups) + share.group,
            share.group * small(Size::GroupChannels) + member,
        );
        (table, channel, repeat)
    }
}

#[cube]
fn entry(share: &Share, index: u32, #[comptime] v: Variant) -> Four {
    if comptime![matches!(v.job, Job::Track | Job::Average)] {
        let statistic = index * small(Size::Channels) + share.group;
        contribution(load::<Four>(Role::Statistics, statistic as usize, v))
    } else if comptime![v.has(Role::Messages)] {
        received(index, share.group, v)
    } else {
        let (table, channel, repeat) = place(share, index, v);
        let slot = (channel * small(Size::Repeats) + repeat) as usize;
        let at = share.first_table + table;
        let partial = if comptime![v.is_banded()] {
            tallied(at, slot, v)
        } else {
            load::<Four>(Role::Partials, at as usize * size(Size::Slots) + slot, v)
        };
        if comptime![v.has(Role::Sums) && v.focus != Focus::Parameter] {
            let weight = slot_parameters(share.sample, channel, v).0;
            partial * Four::new(select(flag(Size::WeighsPartials), weight, real(1.0)))
        } else if comptime![v.has(Role::Scale)] {
            let sample = divide(table, Size::SampleTables).0;
            let gain = in_row::<Real>(Role::Scale, sample, channel as usize, v) + real(1.0);
            partial * four(gain, gain, real(1.0), real(1.0))
        } else {
            partial
        }
    }
}

/// Combines every `members`-th entry, from `member` on.
#[cube]
fn gather(share: &Share, member: u32, members: u32, #[comptime] v: Variant) -> Four {
    let nothing = Four::new(real(0.0));
    let mut total = nothing;
    let mut index = member;
    while index < share.count {
        let end = min(index + members * comptime![4 * RUN], share.count);
        let mut run = nothing;
        while index < end {
            let mut batch = Sequence::<Four>::new();
            #[unroll]
            for step in 0..4u32 {
                let wanted = index + step * members;
                let found = entry(share, select(wanted < end, wanted, index), v);
                batch.push(select(wanted < end, found, nothing));
            }
            let (left, right) = (combine(batch[0], batch[1], v), combine(batch[2], batch[3], v));
            run = combine(run, combine(left, right, v), v);
            index += members * 4;
        }
        total = combine(total, run, v);
    }
    total
}

#[cube]
pub fn merge(#[comptime] v: Variant) {
    let (mut table, cube) = (new_table(v), cube_number());
    if comptime![v.has(Role::Sums) && Role::PARAMETER_GRADIENTS.iter().any(|&role| v.has(role))] {
        // After the statistics' cubes come those that add up each parameter over all samples.
        let first = small(Size::FirstParameterCube);
        if cube < first {
            merge_in_teams(&mut table, cube, v);
        } else {
            merge_in_teams(&mut table, cube - first, comptime![v.by_parameter()]);
        }
    } else {
        merge_in_teams(&mut table, cube, v);
    }
}

/// The teams in all, those in a cube, and their members.
fn team_sizes(v: Variant) -> [Size; 3] {
    match v.focus {
        Focus::Parameter => [Size::Channels, Size::ParameterTeams, Size::ParameterMembers],
        _ => [Size::AllTeams, Size::Teams, Size::Members],
    }
}

#[cube]
fn merge_in_teams(table: &mut Shared<[Four]>, cube: u32, #[comptime] v: Variant) {
    let (teams, members) = (small(comptime![team_sizes(v)[1]]), small(comptime![team_sizes(v)[2]]));
    let (member, team) = divide(UNIT_POS_X, comptime![team_sizes(v)[1]]);
    let number = cube * teams + team;
    let exists = member < members && number < small(comptime![team_sizes(v)[0]]);
    let mut found = Four::new(real(0.0));
    if exists {
        found = gather(&share_of(number, v), member, members, v);
    }
    table[UNIT_POS_X as usize] = found;
    fold(table, teams, members, v);
    if exists && member == 0 {
        let total = table[UNIT_POS_X as usize];
        if comptime![v.job == Job::Track] {
            track(number, total, v);
        } else if comptime![v.job == Job::MergeSums] {
            pass_on(number, total, v);
        } else if comptime![v.job == Job::MergeModulation] {
            write_modulation(number, total, v);
        } else if comptime![v.source == Source::Summary] {
            summarize(number as usize, nan_unless_finite(total), v);
        } else if comptime![v.has(Role::Message)] {
            send(number as usize, nan_unless_finite(total), v);
        } else {
            complete(number, nan_unless_finite(total), v);
        }
    }
}

/// A cumulative average, in one cube: first all channels are looked at, and then all are updated.
#[cube]
pub fn average(#[comptime] v: Variant) {
    let mut table = new_table(v);
    let (zero, one) = (real(0.0), real(1.0));
    // The channels that are not finite, those with values, and the counter as a high and a low part.
    let mut tally = Four::new(zero);
    let mut channel = UNIT_POS_X;
    while channel < small(Size::Channels) {
        let batch = gather(&share_of(channel, v), 0u32, 1u32, v);
        tally += four(select(is_usable(batch), zero, one), batch.extract(2usize), zero, zero);
        channel += comptime![Variant::THREADS];
    }
    if comptime![v.has(Role::Counter)] {
        if UNIT_POS_X == 0 {
            let seen = batches_seen(v);
            let high = Real::cast_from(seen);
            tally += four(zero, zero, high, Real::cast_from(seen - Wide::cast_from(high)));
        }
    }
    put_partial(&mut table, &this_thread(true), 0u32, tally, v);
    reduce(&mut table, v);
    let tally = table[0];
    if tally.extract(0usize) == zero && tally.extract(1usize) > zero {
        let mut weights = given_weights();
        if comptime![v.has(Role::Counter)] {
            let seen =
                Wide::cast_from(tally.extract(2usize)) + Wide::cast_from(tally.extract(3usize));
            weights.new = constant::<Wide>(1.0) / (seen + constant::<Wide>(1.0));
            weights.old = constant::<Wide>(1.0) - weights.new;
        }
        channel = UNIT_POS_X;
        while channel < small(Size::Channels) {
            update(channel, gather(&share_of(channel, v), 0u32, 1u32, v), &weights, v);
            channel += comptime![Variant::THREADS];
        }
        if UNIT_POS_X == 0 {
            count_batch(v);
        }
    }
}

#[cube]
fn pass_on(number: u32, sums: Four, #[comptime] v: Variant) {
    if comptime![!v.has(Role::Sums) || v.focus == Focus::Parameter] {
        write_gradients(number, sums, v);
    } else {
        let mut weighted = sums;
        if !flag(Size::WeighsPartials) {
            let (sample, channel) = divide(number, Size::Groups);
            weighted *= Four::new(slot_parameters(sample, channel, v).0);
        }
        let at = number as usize;
        store::<Real>(Role::Sums, at, weighted.extract(0usize), v);
        store::<Real>(Role::Sums, size(Size::Statistics) + at, weighted.extract(1usize), v);
    }
}

/// Writes the gradients of a scale, a shift and a gate at one parameter of one row.
#[cube]
fn write_modulation(number: u32, sums: Four, #[comptime] v: Variant) {
    let (row, parameter) = divide(number, Size::Groups);
    let (row, at, plain) = (row as usize, parameter as usize, sums.extract(0usize));
    if comptime![v.has(Role::Dscale)] {
        let (weight, bias) = own_parameters(parameter, v);
        let dscale = fma(weight, sums.extract(1usize), bias * plain);
        store::<Real>(Role::Dscale, row * pitch(Role::Dscale) + at, dscale, v);
    }
    if comptime![v.has(Role::Dshift)] {
        store::<Real>(Role::Dshift, row * pitch(Role::Dshift) + at, plain, v);
    }
    if comptime![v.has(Role::Dgate)] {
        store::<Real>(Role::Dgate, row * pitch(Role::Dgate) + at, sums.extract(3usize), v);
    }
}

/// Writes a channel's part of a [message](crate::Collective::all_gather).
#[cube]
fn send(channel: usize, moments: Four, #[comptime] v: Variant) {
    let count = Wide::cast_from(moments.extract(0usize));
    let mut spread = Wide::cast_from(moments.extract(3usize));
    if comptime![!v.portable] {
        spread *= count;
    }
    store::<Wide>(Role::Message, 4 * channel, count, v);
    store::<Real>(Role::Message, 4 * channel + 1, moments.extract(1usize), v);
    store::<Real>(Role::Message, 4 * channel + 2, moments.extract(2usize), v);
    store::<Wide>(Role::Message, 4 * channel + 3, spread, v);
    if channel == 0 {
        let end = 4 * size(Size::Statistics);
        store::<Wide>(Role::Message, end, wide_number(Number::FirstNote), v);
        store::<Wide>(Role::Message, end + 1, wide_number(Number::SecondNote), v);
    }
}

/// A channel's moments in a rank's message.
#[cube]
fn received(rank: u32, channel: u32, #[comptime] v: Variant) -> Four {
    let at = rank as usize * (4 * size(Size::Statistics) + 2) + 4 * channel as usize;
    let (count, mean) =
        (load::<Wide>(Role::Messages, at, v), load::<Wide>(Role::Messages, at + 1, v));
    let mut spread = load::<Wide>(Role::Messages, at + 3, v);
    let high = Real::cast_from(mean);
    let mut low = load::<Wide>(Role::Messages, at + 2, v);
    if comptime![!v.portable] {
        spread /= max(count, constant::<Wide>(1.0));
        low += mean - Wide::cast_from(high);
    }
    four(Real::cast_from(count), high, Real::cast_from(low), Real::cast_from(spread))
}
