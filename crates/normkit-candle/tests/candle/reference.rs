//! The test kit's cases, on the engine and on candle's own operations.

use std::process::Command;

use normkit::Activation;
use normkit_testkit::{check, conformance_cases, random_case};

use crate::backend::{Candle, offered};
use crate::harness::{COMPOSED, DEVICE};

fn assert_random_cases(seeds: std::ops::Range<u64>, max_elements: usize) {
    // candle has no erfc, without which GELU's slope far below 0 has only an absolute accuracy.
    let composed = std::env::var(COMPOSED).is_ok();
    let failures: Vec<_> = seeds
        .filter_map(|seed| {
            let mut case = offered(random_case(seed, max_elements));
            if composed && case.activation == Activation::Gelu {
                case.activation = Activation::GeluTanh;
            }
            let failure = check(&mut Candle { permuted: seed % 3 == 0 }, &case).err()?;
            Some(format!("{failure}\n{case:?}"))
        })
        .collect();
    let first = &failures[..failures.len().min(4)];
    assert!(failures.is_empty(), "{} failed:\n\n{}", failures.len(), first.join("\n\n"));
}

#[test]
fn conformance_on_the_engine() {
    for mut each in conformance_cases().into_iter().filter(|each| each.case.elements() < 1 << 20) {
        each.case = offered(each.case);
        for permuted in [false, true] {
            assert_eq!(each.check(&mut Candle { permuted }), Ok(()), "{}", each.name);
        }
    }
}

#[test]
fn small_random_cases() {
    // On a GPU, nearly every case compiles kernels of its own.
    assert_random_cases(0..if DEVICE.is_cuda() { 100 } else { 2000 }, 200);
}

#[test]
fn large_random_cases_on_the_engine() {
    assert_random_cases(2000..2060, 400_000);
}

/// Runs the other tests as a device without a kernel would.
#[test]
fn all_but_those_on_the_engine_pass_on_candles_operations() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    let run = tests.args(["--skip", "on_the_engine"]).env(COMPOSED, "1").output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stdout));
}
