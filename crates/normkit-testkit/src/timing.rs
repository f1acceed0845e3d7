//! The one loop that times calls.

use std::array;
use std::time::{Duration, Instant};

const FEWEST_TURNS: usize = 5;

/// The median seconds of a call for each of `N` contenders, which take turns for at least `least`,
/// so that a change in the machine's speed meets them all.
///
/// `run(contender, calls)` returns when that many calls have finished. In each turn one call warms
/// the cache, and then a batch about as long as `batch` is timed.
pub fn time_by_turns<const N: usize, E>(
    least: Duration,
    batch: Duration,
    mut run: impl FnMut(usize, u32) -> Result<(), E>,
) -> Result<[f64; N], E> {
    let mut time = |contender, calls| {
        let start = Instant::now();
        run(contender, calls).map(|()| start.elapsed().as_secs_f64() / f64::from(calls))
    };
    let (mut times, mut turns, start) = (array::from_fn(|_| Vec::new()), 0, Instant::now());
    while turns < FEWEST_TURNS || start.elapsed() < least {
        for (contender, times) in times.iter_mut().enumerate() {
            let calls = (batch.as_secs_f64() / time(contender, 1)?).clamp(1.0, 1e5);
            times.push(time(contender, calls as u32)?);
        }
        turns += 1;
    }
    Ok(times.map(|mut times| *times.select_nth_unstable_by(turns / 2, f64::total_cmp).1))
}
