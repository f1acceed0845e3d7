//! The options that both subcommands have.

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use normkit::{Engine, SimdLevel};

#[derive(Args)]
#[command(next_help_heading = "Machine and output")]
pub struct Machine {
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

impl Machine {
    /// Starts the threads, so call it once.
    pub fn start_engine(&self) -> Result<Engine> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        pool.build_global().context("cannot start the threads")?;
        Ok(self.level.into_iter().try_fold(Engine::new(), Engine::with_level)?)
    }
}
