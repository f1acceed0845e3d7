//! The same bits for any number of threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use normkit::{Engine, Executor, Layout, Serial};
use normkit_testkit::Operation::{Batch, Group, Instance};
use normkit_testkit::{Case, Failure, Operation, check, random_case, run};

use crate::harness::{assert_each, cases_over, seeds};

/// Gives each job a thread of its own, the last job first, and records the most jobs in a call.
struct Spawning {
    threads: usize,
    most_jobs: Arc<AtomicUsize>,
}

impl Executor for Spawning {
    fn threads(&self) -> usize {
        self.threads
    }

    fn spins(&self) -> bool {
        self.threads % 2 == 1
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        self.most_jobs.fetch_max(jobs, Ordering::Relaxed);
        std::thread::scope(|scope| {
            for index in (0..jobs).rev() {
                scope.spawn(move || job(index));
            }
        });
    }
}

pub fn assert_repeatable(cases: impl IntoIterator<Item = Case>) {
    assert_each(cases, |engine, case, inputs| {
        let serial = run(&mut engine.clone().with_executor(Serial), case, inputs)?;
        let mut differing = Vec::new();
        for threads in [1, 2, 3, 7, 17] {
            let executor = Spawning { threads, most_jobs: Arc::default() };
            if run(&mut engine.clone().with_executor(executor), case, inputs)? != serial {
                differing.push(format!("{threads} threads"));
            }
        }
        if run(engine, case, inputs)? != serial {
            differing.push("a used engine".into());
        }
        let failure = Failure::Wrong(format!("the bits differ on {differing:?}"));
        differing.is_empty().then_some(()).ok_or(failure)
    });
}

#[test]
fn random_shapes_repeat() {
    assert_repeatable(seeds(200).map(|seed| random_case(seed, 1_000_000)));
}

#[test]
fn awkward_splits_repeat() {
    let volumes: &[&[usize]] =
        &[&[1, 1, 300_007], &[1, 6, 251, 251], &[17, 509, 7, 7], &[5, 3, 20_011]];
    assert_repeatable(cases_over(48, &[Batch, Group, Instance], volumes));
    assert_repeatable(cases_over(
        48,
        &Operation::ALL,
        &[&[100_003, 3], &[3, 100_003], &[301, 1100]],
    ));
}

/// Such a batch is cut between its samples, and not between its channels.
#[test]
fn short_planes_of_a_large_batch_repeat() {
    let cases = cases_over(16, &[Batch], &[&[300, 5, 141], &[1100, 2, 130]]);
    assert_repeatable(cases.into_iter().map(|case| Case { layout: Layout::ChannelsFirst, ..case }));
}

/// Threads that have no rows left take strips of columns.
#[test]
fn strips_repeat() {
    let shapes: &[&[usize]] = &[&[1, 330, 700], &[2, 256, 530], &[520, 407]];
    let cases = cases_over(30, &[Batch, Group, Operation::Data], shapes);
    assert_repeatable(cases.into_iter().map(|case| Case { layout: Layout::ChannelsLast, ..case }));
    let wide = Case { layout: Layout::ChannelsLast, ..Case::new(Batch, &[8, 1024, 7, 7]) };
    assert!(most_jobs(&wide, 17) >= 16);
}

fn most_jobs(case: &Case, threads: usize) -> usize {
    let most_jobs = Arc::<AtomicUsize>::default();
    let executor = Spawning { threads, most_jobs: Arc::clone(&most_jobs) };
    check(&mut Engine::new().with_executor(executor), case).unwrap();
    most_jobs.load(Ordering::Relaxed)
}

#[test]
fn one_sample_uses_every_thread() {
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        for operation in [Batch, Group, Instance] {
            let case = Case { layout, ..Case::new(operation, &[1, 16, 256, 256]) };
            assert!(most_jobs(&case, 4) >= 4, "{operation:?}, {layout:?}");
        }
    }
}

#[test]
fn a_small_input_stays_on_the_calling_thread() {
    for operation in Operation::ALL {
        assert!(most_jobs(&Case::new(operation, &[16, 32]), 4) <= 1, "{operation:?}");
    }
}
