//! `normkit check`: the conformance cases and random ones, at each instruction set.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use normkit::{Engine, SimdLevel};
use normkit_testkit::{Failure, SCENARIOS, check, conformance_cases, random_case};
use serde::Serialize;

use crate::machine::Machine;

#[derive(Args)]
#[group(id = "check")]
pub struct Options {
    /// How many random cases to run after the named ones
    #[arg(long, default_value_t = 2000)]
    random: u64,

    /// The first random case's seed; each later case takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,

    #[command(flatten)]
    machine: Machine,
}

#[derive(Serialize)]
struct Report {
    threads: usize,
    levels: Vec<Tally>,
}

/// The outcome at one instruction set.
#[derive(Default, Serialize)]
struct Tally {
    level: &'static str,
    passed: u64,
    failures: Vec<String>,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (machine, engine) = (&options.machine, options.machine.start_engine()?);
    let mut report = Report { threads: engine.threads(), levels: Vec::new() };
    for level in SimdLevel::available().filter(|&level| machine.level.unwrap_or(level) == level) {
        let tally = check_level(options, &mut engine.clone().with_level(level)?);
        if !machine.json {
            writeln!(out, "{level:8} {} passed, {} failed", tally.passed, tally.failures.len())?;
            tally.failures.iter().try_for_each(|failure| writeln!(out, "  {failure}"))?;
        }
        report.levels.push(tally);
    }
    if machine.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    }
    report.verdict()
}

fn check_level(options: &Options, engine: &mut Engine) -> Tally {
    let mut tally = Tally { level: engine.level().name(), ..Tally::default() };
    for conformance in conformance_cases() {
        tally.record(&conformance.name, conformance.check(engine));
    }
    for (name, scenario) in SCENARIOS {
        tally.record(name, scenario(engine));
    }
    for seed in (0..options.random).map(|index| options.seed.wrapping_add(index)) {
        // Most cases are small, and a few are large enough to be split over threads.
        let case = random_case(seed, if seed % 25 == 0 { 1_000_000 } else { 5000 });
        let name =
            format!("seed {seed}, {} {:?} in {}", case.operation.name(), case.shape, case.dtype);
        tally.record(&name, check(engine, &case).map(drop));
    }
    tally
}

impl Tally {
    fn record(&mut self, name: &str, outcome: Result<(), Failure>) {
        match outcome {
            Ok(()) => self.passed += 1,
            Err(failure) => self.failures.push(format!("{name}: {failure}")),
        }
    }
}

impl Report {
    fn verdict(&self) -> Result<()> {
        let failed: usize = self.levels.iter().map(|tally| tally.failures.len()).sum();
        ensure!(failed == 0, "{failed} of the checks failed");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failure_at_any_level_fails_the_command() {
        let mut report = Report { threads: 1, levels: vec![Tally::default(), Tally::default()] };
        report.levels[1].record("fine", Ok(()));
        assert!(report.verdict().is_ok());
        report.levels[0].record("tails", Err(Failure::Wrong("Y is off".into())));
        assert_eq!(report.levels[0].failures, ["tails: Y is off"]);
        assert_eq!(report.verdict().unwrap_err().to_string(), "1 of the checks failed");
    }
}
