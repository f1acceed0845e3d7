//! `normkit check`: the conformance cases and random ones, at each instruction set.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use normkit::{Engine, SimdLevel};
use normkit_testkit::{
    Conformance, Failure, SCENARIOS, conformance_cases, modulated_conformance_cases, random_case,
    random_modulated_case,
};
use serde::Serialize;

use crate::machine::{Device, Machine};

#[derive(Args)]
#[group(id = "check")]
pub struct Options {
    /// How many random cases to run after the named ones [default: 2000, or 200 on a GPU]
    #[arg(long)]
    random: Option<u64>,

    /// The first random case's seed; each later case takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,

    /// With --device cuda: only compile the kernels, for a compute capability such as 90. Needs no GPU
    #[arg(long, value_name = "CAPABILITY")]
    compile_for: Option<u32>,

    #[command(flatten)]
    machine: Machine,
}

#[derive(Serialize)]
struct Report {
    threads: usize,
    levels: Vec<Tally>,
}

/// The outcome at one instruction set, or on one GPU.
#[derive(Default, Serialize)]
struct Tally {
    level: String,
    passed: u64,
    /// Cases of a type that the device lacks.
    skipped: u64,
    failures: Vec<String>,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (machine, engine) = (&options.machine, options.machine.start_engine()?);
    let mut report = Report { threads: engine.threads(), levels: Vec::new() };
    let mut add = |tally: Tally| {
        let written = if machine.json { Ok(()) } else { tally.write(out) };
        report.levels.push(tally);
        written
    };
    if machine.device == Device::Cpu {
        ensure!(options.compile_for.is_none(), "--compile-for is for --device cuda");
        for level in SimdLevel::available().filter(|&level| machine.level.unwrap_or(level) == level)
        {
            add(check_level(options, &mut engine.clone().with_level(level)?))?;
        }
    } else {
        add(check_gpu(options)?)?;
    }
    if machine.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    }
    report.verdict()
}

fn named_cases() -> impl Iterator<Item = Conformance> {
    conformance_cases().into_iter().chain(modulated_conformance_cases())
}

fn check_level(options: &Options, engine: &mut Engine) -> Tally {
    let mut tally = Tally { level: engine.level().name().into(), ..Tally::default() };
    for conformance in named_cases() {
        tally.record(&conformance.name, conformance.check(engine));
    }
    for (name, scenario) in SCENARIOS {
        tally.record(name, scenario(engine));
    }
    for random in options.random_cases(2000, 5000) {
        tally.record(&random.name, random.check(engine));
    }
    tally
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn check_gpu(options: &Options) -> Result<Tally> {
    use normkit_testkit::{EverySchedule, Inputs, run};

    use crate::gpu;

    let device = options.machine.device;
    let open = || {
        options.compile_for.map_or_else(|| gpu::open(device), |to| gpu::open_compiler(device, to))
    };
    let check = |gpu: &mut normkit_gpu::Gpu, at: &Conformance| match options.compile_for {
        Some(_) => run(gpu, &at.case, &Inputs::of(&at.case)?).map(drop),
        None => at.check(&mut EverySchedule(gpu)),
    };
    let mut tally = Tally { level: open()?.name(), ..Tally::default() };
    let cases: Vec<_> = named_cases().chain(options.random_cases(200, 40_000)).collect();
    for (case, outcome) in cases.iter().zip(gpu::check(open, &cases, check)?) {
        match outcome {
            Some(outcome) => tally.record(&case.name, outcome),
            None => tally.skipped += 1,
        }
    }
    Ok(tally)
}

#[cfg(not(any(feature = "cuda", feature = "wgpu")))]
fn check_gpu(options: &Options) -> Result<Tally> {
    Err(options.machine.device.missing())
}

impl Options {
    /// Most cases have up to `usual` elements, and a few enough to be split over many threads.
    fn random_cases(&self, default_count: u64, usual: usize) -> impl Iterator<Item = Conformance> {
        (0..self.random.unwrap_or(default_count)).map(move |index| {
            let seed = self.seed.wrapping_add(index);
            let draw = if seed % 4 == 3 { random_modulated_case } else { random_case };
            let case = draw(seed, if seed % 25 == 0 { 1_000_000 } else { usual });
            let name = format!(
                "seed {seed}, {} {:?} in {}",
                case.operation.name(),
                case.shape,
                case.dtype
            );
            Conformance { name, case, figures: Vec::new() }
        })
    }
}

impl Tally {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "{:8} {} passed, {} failed", self.level, self.passed, self.failures.len())?;
        match self.skipped {
            0 => writeln!(out),
            skipped => writeln!(out, ", {skipped} skipped for a type that the device lacks"),
        }?;
        self.failures.iter().try_for_each(|failure| writeln!(out, "  {failure}"))
    }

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
