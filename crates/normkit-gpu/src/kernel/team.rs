//! The teams of a cube, and how their threads combine what they find, in a table in shared memory.

use cubecl::prelude::*;

use super::access::*;
use super::moments::merged;
use super::{Job, Size, Variant};

/// A thread's place in its cube.
#[derive(CubeType, Clone, Copy)]
pub struct Thread {
    pub team: u32,
    pub member: u32,
    /// False for the threads that are left over.
    pub in_team: bool,
}

/// Neighbouring threads read neighbouring memory: with `interleaved` that is another team's.
#[cube]
pub fn this_thread(#[comptime] interleaved: bool) -> Thread {
    let teams = small(Size::Teams);
    let in_team = UNIT_POS_X < teams * small(Size::Members);
    if interleaved {
        let (member, team) = divide(UNIT_POS_X, Size::Teams);
        Thread { team, member, in_team }
    } else {
        let (team, member) = divide(UNIT_POS_X, Size::Members);
        Thread { team: min(team, teams - 1), member, in_team }
    }
}

#[cube]
pub fn cube_number() -> u32 {
    CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X
}

/// A team's number among those of all cubes.
#[cube]
pub fn team_number(team: u32) -> u32 {
    cube_number() * small(Size::Teams) + team
}

#[cube]
pub fn slots_in_cube(#[comptime] v: Variant) -> u32 {
    small(Size::Teams) * comptime![v.lanes() as u32]
}

/// Room for every thread's partials and, at other times, for two entries a slot or a band's tallies.
#[cube]
pub fn new_table(#[comptime] v: Variant) -> Shared<[Four]> {
    let least = comptime![if v.is_banded() { 4 } else { 2 }];
    Shared::<[Four]>::new_slice(comptime![Variant::THREADS as usize * v.lanes().max(least)])
}

/// Sums a vector's lanes, unless each is a slot of its own.
#[cube]
pub fn pool(values: Values, #[comptime] v: Variant) -> Pooled {
    if comptime![v.lanes() == v.width] {
        Pooled::cast_from(values)
    } else {
        Pooled::new(values.vector_sum())
    }
}

/// Merges moments, or adds sums.
#[cube]
pub fn combine(a: Four, b: Four, #[comptime] v: Variant) -> Four {
    if comptime![matches!(v.job, Job::Forward | Job::MergeMoments)] {
        merged(a, b, v)
    } else {
        a + b
    }
}

/// Puts a thread's partial for one lane in the table.
#[cube]
pub fn put_partial(
    table: &mut Shared<[Four]>,
    thread: &Thread,
    lane: u32,
    partial: Four,
    #[comptime] v: Variant,
) {
    if thread.in_team {
        let index = thread.member * slots_in_cube(v) + lane * small(Size::Teams) + thread.team;
        table[index as usize] = partial;
    }
}

/// Combines the table's rows of `slots` into its first: pairwise, in an order that the sizes decide.
#[cube]
pub fn fold(table: &mut Shared<[Four]>, slots: u32, rows: u32, #[comptime] v: Variant) {
    let mut members = rows;
    sync_cube();
    while members > 1 {
        let staying = members - members / 2;
        let mut index = UNIT_POS_X;
        while index < members / 2 * slots {
            let (ours, theirs) = (index as usize, (index + staying * slots) as usize);
            table[ours] = combine(table[ours], table[theirs], v);
            index += comptime![Variant::THREADS];
        }
        members = staying;
        sync_cube();
    }
}

/// Combines the partials, and returns the total of this thread's slot.
#[cube]
pub fn reduce(table: &mut Shared<[Four]>, #[comptime] v: Variant) -> Four {
    let slots = slots_in_cube(v);
    fold(table, slots, small(Size::Members), v);
    let mut total = Four::new(real(0.0));
    if UNIT_POS_X < slots {
        total = table[UNIT_POS_X as usize];
    }
    total
}
