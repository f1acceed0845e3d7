//! The size of the machine's cache. It chooses how memory is accessed, and never what is computed.

use std::fs;
use std::sync::LazyLock;

/// For a system that does not say: that of a desktop processor.
const USUAL_BYTES: usize = 32 << 20;

/// A smaller cache is a phone's, which has no streaming stores. A larger one is a server's, of which
/// a few cores seldom get more.
pub const LEAST_BYTES: usize = 4 << 20;
const MOST_BYTES: usize = 64 << 20;

/// The last-level cache that a pass can count on.
pub fn last_level_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let size = |index| {
            let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
            fs::read_to_string(path).ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()
        };
        let largest = (0..).map_while(size).max();
        largest.map_or(USUAL_BYTES, |kib| kib.saturating_mul(1024).clamp(LEAST_BYTES, MOST_BYTES))
    });
    *BYTES
}
