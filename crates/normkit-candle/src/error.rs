//! normkit's errors as candle's.

pub trait IntoCandle<T> {
    fn candle(self) -> candle_core::Result<T>;
}

impl<T> IntoCandle<T> for normkit::Result<T> {
    #[inline]
    fn candle(self) -> candle_core::Result<T> {
        self.map_err(candle_core::Error::wrap)
    }
}

/// Returns an error in normkit's form unless the condition holds. The last two arguments are
/// format strings.
macro_rules! require {
    ($holds:expr, $argument:expr, $expected:literal, $found:literal) => {
        let holds: bool = $holds;
        if !holds {
            let error =
                normkit::Error::invalid($argument, format_args!($expected), format_args!($found));
            return Err(candle_core::Error::wrap(error));
        }
    };
}
pub(crate) use require;
