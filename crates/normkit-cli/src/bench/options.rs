//! The options of `normkit bench`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgAction, Args, ValueEnum};
use normkit::{Activation, DType, Layout};
use normkit_testkit::Operation;
use serde::Serialize;

use crate::machine::Machine;

#[derive(Args)]
#[group(id = "bench")]
pub struct Options {
    /// The norm: batch, sparse, folded, data, group, instance, layer or rms
    #[arg(long = "op", visible_alias = "operation", default_value = "batch", value_parser = operation)]
    pub operation: Operation,

    /// Sizes in PyTorch's order whatever the layout, such as 32,64,56,56 [default: built-in shapes]
    #[arg(long, num_args = 1.., action = ArgAction::Set, value_name = "SIZES")]
    pub shape: Option<Vec<String>>,

    /// The tensors' type: f32, f64, f16 or bf16
    #[arg(long, visible_alias = "type", default_value = "f32")]
    pub dtype: DType,

    /// Channels first (nchw) or last (nhwc) [default: both]
    #[arg(long, value_parser = layout)]
    pub layout: Option<Layout>,

    /// PyTorch's name for the activation, or none [default: the one usual with the norm]
    #[arg(long, value_parser = activation)]
    pub activation: Option<Activation>,

    /// Add a residual before the activation
    #[arg(long)]
    pub residual: bool,

    /// What to time [default: inference for folded, else step]
    #[arg(long, value_enum, ignore_case = true)]
    pub pass: Option<Pass>,

    /// Groups of channels (group) [default: 32]
    #[arg(long)]
    pub groups: Option<usize>,

    /// Trailing axes to normalise (layer, rms) [default: 1]
    #[arg(long)]
    pub normalized_axes: Option<usize>,

    /// Normalise over the channels instead (layer, rms)
    #[arg(long, conflicts_with = "normalized_axes")]
    pub over_channels: bool,

    /// Give each sample a scale and a shift (layer, rms, group)
    #[arg(long)]
    pub modulate: bool,

    /// Add a branch before the norm (layer, rms)
    #[arg(long)]
    pub add: bool,

    /// Give each sample a gate for that branch
    #[arg(long, requires = "add")]
    pub gate: bool,

    /// Columns in a slot (data)
    #[arg(long, visible_alias = "slots")]
    pub slot_dim: Option<usize>,

    /// Mask out all but this share of each sample, such as 0.6 or 60% (not data, layer or rms)
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub mask: Option<f64>,

    /// Where packed samples start and end, such as 0,10,25 (group, instance)
    #[arg(long, num_args = 1.., action = ArgAction::Set, value_name = "ROWS")]
    pub offsets: Option<Vec<String>>,

    /// Offsets that divide the rows into this many samples (group, instance)
    #[arg(long, conflicts_with = "offsets", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub samples: Option<u32>,

    /// The least time to spend timing each case
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    pub seconds: Duration,

    /// The cache in MB that the floor assumes
    #[arg(long, default_value_t = 32)]
    pub cache_mb: u32,

    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// A training forward pass and a backward pass with all gradients
    #[value(alias = "train", alias = "training")]
    Step,
    /// A forward pass, with running statistics for batch and sparse
    #[value(alias = "eval")]
    Inference,
}

impl Options {
    pub fn pass(&self) -> Pass {
        let is_folded = self.operation == Operation::Folded;
        self.pass.unwrap_or(if is_folded { Pass::Inference } else { Pass::Step })
    }
}

/// A name without its case and its separators.
fn letters(name: &str) -> String {
    name.replace(['_', '-', ' '], "").to_lowercase()
}

fn operation(name: &str) -> Result<Operation> {
    let name = letters(name);
    let known =
        Operation::ALL.into_iter().find(|each| each.name() == name.trim_end_matches("norm"));
    known.with_context(|| {
        format!("expected one of {}", Operation::ALL.map(Operation::name).join(", "))
    })
}

fn layout(name: &str) -> Result<Layout> {
    Ok(match letters(name).trim_start_matches("channels") {
        "first" | "nchw" | "ncdhw" | "contiguous" => Layout::ChannelsFirst,
        "last" | "nhwc" | "ndhwc" | "last3d" => Layout::ChannelsLast,
        _ => bail!("expected first (nchw) or last (nhwc)"),
    })
}

fn activation(name: &str) -> Result<Activation> {
    Ok(if letters(name) == "prelu" { Activation::Prelu } else { name.parse()? })
}

fn share(text: &str) -> Result<f64> {
    let share = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>()? / 100.0,
        None => text.trim().parse()?,
    };
    ensure!((0.0..=1.0).contains(&share), "expected 0 to 1, or 0% to 100%");
    Ok(share)
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Reads a list as people write it, which the shell may have split into several words.
pub fn whole_numbers(argument: &str, words: &[String]) -> Result<Vec<usize>> {
    let text = words.join(" ");
    let is_separator = |letter: char| letter.is_whitespace() || ",xX×[]()".contains(letter);
    let number = |part: &str| {
        let number = part.replace('_', "").parse().ok();
        number.with_context(|| {
            format!("{argument}: expected whole numbers, found {part:?} in {text:?}")
        })
    };
    let parts = text.trim().trim_start_matches("torch.Size").split(is_separator);
    parts.filter(|part| !part.is_empty()).map(number).collect()
}
