//! What the tests share.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;

use normkit::{Engine, SimdLevel};
use normkit_testkit::Operation::{Batch, Group, Instance, Layer};
use normkit_testkit::{Case, Failure, Inputs, Operation, judge, random_settings, run};

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, parse)
}

/// The seeds of a test that usually draws `count` cases.
pub fn seeds(count: usize) -> Range<u64> {
    let first = setting("NORMKIT_TEST_SEED", 0);
    first..first + (count as f64 * setting("NORMKIT_TEST_EFFORT", 1.0)).ceil() as u64
}

/// An engine for each instruction set of this machine.
pub fn engines() -> impl Iterator<Item = Engine> {
    SimdLevel::available().map(|level| Engine::new().with_level(level).unwrap())
}

/// Cases with random settings, for each operation and shape in turn.
pub fn cases_over(count: usize, operations: &[Operation], shapes: &[&[usize]]) -> Vec<Case> {
    let case = |seed| {
        let turn = seed as usize;
        let shape = shapes[turn / operations.len() % shapes.len()];
        random_settings(seed, Case::new(operations[turn % operations.len()], shape))
    };
    seeds(count).map(case).collect()
}

/// Cases whose sizes are powers of two, as in most models. They lie on the schedule's thresholds,
/// which random sizes seldom meet.
pub fn round_cases(count: usize) -> impl Iterator<Item = Case> {
    seeds(count).map(|seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let operation = random.choice([Batch, Group, Group, Instance, Layer]).unwrap();
        let mut shape = vec![1; 3];
        (0..random.usize(12..=15)).for_each(|_| shape[random.usize(..3)] *= 2);
        random_settings(seed, Case::new(operation, &shape))
    })
}

/// Runs `test` on every case and engine, and reports the smallest of the cases that fail. Each
/// engine serves all the cases, so that stale scratch memory shows.
pub fn assert_each(
    cases: impl IntoIterator<Item = Case>,
    test: impl Fn(&mut Engine, &Case, &Inputs) -> Result<(), Failure>,
) {
    let (mut engines, mut failures, mut runs) = (engines().collect::<Vec<_>>(), Vec::new(), 0);
    for case in cases {
        let inputs = Inputs::of(&case).unwrap();
        for engine in &mut engines {
            let outcome = catch_unwind(AssertUnwindSafe(|| test(engine, &case, &inputs)));
            if let Err(failure) = outcome.unwrap_or(Err(Failure::Wrong("it panicked".into()))) {
                failures
                    .push((case.elements(), format!("{}: {failure}\n{case:?}", engine.level())));
            }
            runs += 1;
        }
    }
    failures.sort_by_key(|&(elements, _)| elements);
    let smallest: Vec<_> = failures.iter().take(4).map(|(_, report)| report.as_str()).collect();
    assert!(runs > 0, "there were no cases");
    assert!(
        failures.is_empty(),
        "{} of {runs} failed:\n\n{}",
        failures.len(),
        smallest.join("\n\n")
    );
}

/// Holds every case to the reference.
pub fn assert_correct(cases: impl IntoIterator<Item = Case>) {
    assert_each(cases, |engine, case, inputs| judge(case, inputs, &run(engine, case, inputs)?));
}

/// Asserts that the values agree within `tolerance`, relative to the larger of 1 and each one.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let bound = tolerance * expected.abs().max(1.0);
        assert!((found - expected).abs() <= bound, "[{index}] is {found}, not {expected}");
    }
}

/// Seeded values between -1 and 1.
pub fn random_values(seed: u64, count: usize) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f64() - 1.0).collect()
}
