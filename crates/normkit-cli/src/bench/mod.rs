//! `normkit bench`: each case is checked, then timed beside a copy of the same size.

mod cases;
mod floor;
mod measure;
mod options;
mod report;

use std::io::Write;

use anyhow::{Context, Result};
use normkit_testkit::Case;

pub use measure::Timing;
pub use options::Options;
use report::{Report, Row};

use crate::machine::Device;

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let cases = cases::of(options)?;
    let mut engine = options.machine.start_engine()?;
    match options.machine.device {
        Device::Cpu => {
            let report = Report::new(options, engine.level().name().into(), engine.threads());
            let time = |case: &Case| measure::check_and_time(&mut engine, case, options.seconds);
            tabulate(options, &cases, report, time, out)
        }
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        device => {
            let gpu = crate::gpu::open(device)?;
            let time = |case: &Case| crate::gpu::check_and_time(&gpu, case, options.seconds);
            tabulate(options, &cases, Report::new(options, gpu.name(), 1), time, out)
        }
        #[cfg(not(any(feature = "cuda", feature = "wgpu")))]
        device => Err(device.missing()),
    }
}

fn tabulate(
    options: &Options,
    cases: &[Case],
    mut report: Report,
    mut check_and_time: impl FnMut(&Case) -> Result<Timing>,
    out: &mut impl Write,
) -> Result<()> {
    let as_table = !options.machine.json;
    if as_table {
        report.write_heading(out)?;
    }
    for case in cases {
        let timing = measure::ensure_room(case).and_then(|()| check_and_time(case));
        let row = Row::new(case, timing.with_context(|| format!("{:?}", case.shape))?, options)?;
        if as_table {
            row.write(out)?;
        }
        report.results.push(row);
    }
    let ending =
        if as_table { report::LEGEND.into() } else { serde_json::to_string_pretty(&report)? };
    Ok(writeln!(out, "{ending}")?)
}
