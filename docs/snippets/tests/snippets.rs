//! The Rust snippets of the README and the manual run.

#![allow(unused_variables, unused_assignments, reason = "a snippet names what it has made")]

type Outcome = Result<(), Box<dyn std::error::Error>>;

include!(concat!(env!("OUT_DIR"), "/snippets.rs"));
