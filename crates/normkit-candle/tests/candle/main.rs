//! The layers, held to the reference and to candle-nn.

mod backend;
mod drop_in;
mod errors;
mod extras;
mod folding;
mod harness;
mod modulation;
mod reference;
