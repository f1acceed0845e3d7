//! The results, as a table or as JSON.

use std::io::{self, Write};

use normkit::{Activation, Cost, Layout, Result};
use normkit_testkit::Case;
use serde::Serialize;

use super::floor::tensors_moved;
use super::measure::Timing;
use super::options::{Options, Pass};

pub const LEGEND: &str = "
Every result matched the reference. MFLOP and MB are a call's least arithmetic and memory traffic.
The floor is the fewest tensors that it can move, given the cache. GB/s counts those, and
\"of copy\" compares that rate with a copy of the same size.";

#[derive(Serialize)]
pub struct Report {
    operation: String,
    pass: Pass,
    dtype: &'static str,
    /// The instruction set, or the GPU.
    level: String,
    threads: usize,
    pub results: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    shape: Vec<usize>,
    layout: &'static str,
    activation: String,
    residual: bool,
    flops: u64,
    bytes: u64,
    floor_tensors: u64,
    floor_seconds: f64,
    seconds: f64,
    gb_per_second: f64,
    copy_gb_per_second: f64,
    share_of_copy: f64,
}

impl Report {
    pub fn new(options: &Options, level: String, threads: usize) -> Self {
        Self {
            operation: options.operation.name(),
            pass: options.pass(),
            dtype: options.dtype.name(),
            level,
            threads,
            results: Vec::new(),
        }
    }

    pub fn write_heading(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { operation, dtype, level, threads, .. } = self;
        let pass = if self.pass == Pass::Step { "training step" } else { "inference" };
        writeln!(out, "{operation} norm, {pass}, {dtype}, {level}, threads: {threads}\n")?;
        write_line(
            out,
            ["shape", "layout", "fused", "MFLOP", "MB", "floor", "time", "GB/s", "of copy"],
        )
    }
}

impl Row {
    pub fn new(case: &Case, timing: Timing, options: &Options) -> Result<Self> {
        let floor_tensors = tensors_moved(case, u64::from(options.cache_mb) * 1_000_000)?;
        let floor_seconds = timing.copy * floor_tensors as f64 / 2.0;
        let tensor_gb = (case.elements() * case.dtype.size()) as f64 / 1e9;
        let Cost { flops, bytes } = cost(case)?;
        Ok(Self {
            shape: case.shape.clone(),
            layout: if case.layout == Layout::ChannelsFirst { "first" } else { "last" },
            activation: activation_name(case.activation),
            residual: case.residual.is_some(),
            flops,
            bytes,
            floor_tensors,
            floor_seconds,
            seconds: timing.call,
            gb_per_second: floor_tensors as f64 * tensor_gb / timing.call,
            copy_gb_per_second: 2.0 * tensor_gb / timing.copy,
            share_of_copy: floor_seconds / timing.call,
        })
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (scale, unit) = if self.seconds < 1e-4 { (1e6, "us") } else { (1e3, "ms") };
        write_line(
            out,
            [
                &format!("{:?}", self.shape).replace(' ', ""),
                self.layout,
                &format!("{}{}", if self.residual { "add, " } else { "" }, self.activation),
                &format!("{:.2}", self.flops as f64 / 1e6),
                &format!("{:.2}", self.bytes as f64 / 1e6),
                &self.floor_tensors.to_string(),
                &format!("{:.2} {unit}", self.seconds * scale),
                &format!("{:.1}", self.gb_per_second),
                &format!("{:.0}%", 100.0 * self.share_of_copy),
            ],
        )
    }
}

fn write_line(out: &mut impl Write, cells: [&str; 9]) -> io::Result<()> {
    let [shape, layout, fused, flops, bytes, floor, time, rate, share] = cells;
    write!(out, "{shape:17} {layout:6} {fused:14} {flops:>7} {bytes:>8} {floor:>5}")?;
    writeln!(out, " {time:>10} {rate:>6} {share:>7}")
}

fn cost(case: &Case) -> Result<Cost> {
    let costs = case.outline()?.costs(case.dtype, case.residual.is_some());
    let mut cost = if case.uses_own_statistics() { costs.forward } else { costs.forward_given };
    if case.has_backward() {
        // The parameters' gradients come from the same reading of the tensors as the input's.
        cost.flops += costs.backward.flops + costs.weight_update.flops;
        cost.bytes += costs.backward.bytes;
    }
    Ok(cost)
}

/// A name that `--activation` reads back.
fn activation_name(activation: Activation) -> String {
    match activation {
        Activation::Identity => "none".into(),
        Activation::ClampedRelu(_) => "relu6".into(),
        Activation::LeakyRelu(_) => "leaky_relu".into(),
        Activation::GeluTanh => "gelu_tanh".into(),
        _ => format!("{activation:?}")
            .to_lowercase()
            .chars()
            .take_while(char::is_ascii_alphabetic)
            .collect(),
    }
}
