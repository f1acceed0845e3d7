//! `normkit bench`: each case is checked, then timed beside a copy of the same size.

mod cases;
mod floor;
mod measure;
mod options;
mod report;

use std::io::Write;

use anyhow::{Context, Result};

pub use options::Options;
use report::{Report, Row};

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let cases = cases::of(options)?;
    let mut engine = options.machine.start_engine()?;
    let mut report = Report::new(options, &engine);
    let as_table = !options.machine.json;
    if as_table {
        report.write_heading(out)?;
    }
    for case in &cases {
        let timing = measure::check_and_time(&mut engine, case, options.seconds);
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
