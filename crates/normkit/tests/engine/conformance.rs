//! The named cases that `normkit check` also runs.

use normkit_testkit::{SCENARIOS, conformance_cases, modulated_conformance_cases};

use crate::harness::engines;

fn assert_conformance(of_size: impl Fn(usize) -> bool) {
    let mut failures = Vec::new();
    for mut engine in engines() {
        let cases = conformance_cases().into_iter().chain(modulated_conformance_cases());
        for each in cases.filter(|each| of_size(each.case.elements())) {
            if let Err(failure) = each.check(&mut engine) {
                failures.push(format!("{} on {}: {failure}", each.name, engine.level()));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn small_cases() {
    assert_conformance(|elements| elements < 1_000_000);
}

#[test]
fn large_cases() {
    assert_conformance(|elements| elements >= 1_000_000);
}

#[test]
fn scenarios() {
    for mut engine in engines() {
        for (name, scenario) in SCENARIOS {
            assert_eq!(scenario(&mut engine), Ok(()), "{name} on {}", engine.level());
        }
    }
}
