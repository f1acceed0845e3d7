//! candle's switch for derivatives of gradients, which only its own operations can give.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const SWITCH: &str = "CANDLE_GRAD_DO_NOT_DETACH";

/// It stays set, since each of candle's threads keeps what it has read.
static SEEN: LazyLock<AtomicBool> = LazyLock::new(|| is_set().into());

fn is_set() -> bool {
    std::env::var_os(SWITCH).is_some_and(|value| !(value.is_empty() || value == "0"))
}

/// A program may set the switch late, so a call that `has_gradients` looks again.
pub fn are_kept(has_gradients: bool) -> bool {
    if has_gradients && is_set() {
        SEEN.store(true, Relaxed);
    }
    SEEN.load(Relaxed)
}
