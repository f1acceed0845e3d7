//! Tables of functions from libraries that are opened at run time.

/// Declares a table of C functions that each return a status, and `bind`, which fills it.
macro_rules! functions {
    (
        $(#[$about:meta])* $table:ident { $($field:ident = $symbol:ident($($input:ty),*);)* }
        $(optional { $($extra:ident = $other:ident($($given:ty),*);)* })?
    ) => {
        $(#[$about])*
        #[derive(Debug)]
        pub struct $table {
            $(pub $field: unsafe extern "system" fn($($input),*) -> std::ffi::c_int,)*
            $($(pub $extra: Option<unsafe extern "system" fn($($given),*) -> std::ffi::c_int>,)*)?
            _library: libloading::Library,
        }

        impl $table {
            /// # Safety
            ///
            /// The library's functions must have the declared types.
            unsafe fn bind(library: libloading::Library) -> std::result::Result<Self, String> {
                Ok(Self {
                    // SAFETY: the caller's promise, and the table keeps the library open.
                    $($field: *unsafe { library.get(stringify!($symbol)) }
                        .map_err(|_| concat!("it has no ", stringify!($symbol)))?,)*
                    // SAFETY: as above.
                    $($($extra: unsafe { library.get(stringify!($other)) }.ok().map(|at| *at),)*)?
                    _library: library,
                })
            }
        }
    };
}

pub(super) use functions;

/// The loader's own words for why it could not open a library.
pub fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
