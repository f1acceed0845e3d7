//! The `normkit` command.

mod bench;
mod check;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod machine;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Times and checks normkit on this machine. With no subcommand it runs `bench`.
#[derive(Parser)]
#[command(name = "normkit", version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    bench: bench::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Time a norm beside a memory copy, by default on ResNet-50's layers.
    Bench(bench::Options),
    /// Compare results with an exact reference, and exit with 1 if any is wrong.
    Check(check::Options),
}

/// What a shell reports for a program that a closed pipe stopped.
const PIPE_CLOSED: u8 = 141;

fn main() -> ExitCode {
    let (arguments, out) = (Arguments::parse(), &mut io::stdout().lock());
    let outcome = match arguments.command.unwrap_or(Command::Bench(arguments.bench)) {
        Command::Bench(options) => bench::run(&options, out),
        Command::Check(options) => check::run(&options, out),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) {
        return PIPE_CLOSED.into();
    }
    // Nothing is left to report to if this fails too.
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}
