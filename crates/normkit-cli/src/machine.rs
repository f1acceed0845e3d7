//! The options that both subcommands have.

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::{Args, ValueEnum, value_parser};
use normkit::{Engine, SimdLevel};

#[derive(Args)]
#[command(next_help_heading = "Machine and output")]
pub struct Machine {
    /// Where to run
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    pub device: Device,

    /// Threads to use [default: one a core]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// Instruction set: portable, neon, avx2 or avx512 [default: the best for bench, all for check]
    #[arg(long, visible_alias = "simd")]
    pub level: Option<SimdLevel>,

    /// Print one JSON document instead of a table
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Device {
    Cpu,
    /// The first NVIDIA GPU; needs the cargo feature of this name
    Cuda,
    /// A GPU through Vulkan, Metal or DX12; needs the cargo feature of this name
    Wgpu,
}

impl Device {
    /// The error for a build without this device's feature.
    pub fn missing(self) -> Error {
        let name = format!("{self:?}").to_lowercase();
        anyhow!("this build has no {name} back end: build with `--features normkit-cli/{name}`")
    }
}

impl Machine {
    /// Starts the threads, so call it once.
    pub fn start_engine(&self) -> Result<Engine> {
        ensure!(self.device == Device::Cpu || self.level.is_none(), "--level is for --device cpu");
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        pool.build_global().context("cannot start the threads")?;
        Ok(self.level.into_iter().try_fold(Engine::new(), Engine::with_level)?)
    }
}
