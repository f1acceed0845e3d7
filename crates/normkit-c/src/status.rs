//! Errors and panics as codes and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use normkit::{Error, Result};

/// How a call ended. After any status but the first, `normkit_error` has a message.
#[repr(C)]
pub enum NormkitStatus {
    /// It ran.
    Ok,
    /// An argument is wrong. Nothing was changed.
    Invalid,
    /// The call is sound, but the engine cannot run it as it is. Nothing was changed.
    Unsupported,
    /// Scratch memory could not be had. No input or state was changed.
    OutOfMemory,
    /// A fault in normkit. The outputs and the state may hold anything.
    Internal,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The message of the latest call on this thread that failed. It lasts until another one does.
#[unsafe(no_mangle)]
pub extern "C" fn normkit_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs a call, and lets nothing unwind out of it.
pub fn guard(call: impl FnOnce() -> Result<()>) -> NormkitStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return NormkitStatus::Ok,
        Ok(Err(error @ Error::Unsupported(_))) => (NormkitStatus::Unsupported, error.to_string()),
        Ok(Err(error @ Error::OutOfMemory { .. })) => {
            (NormkitStatus::OutOfMemory, error.to_string())
        }
        Ok(Err(error)) => (NormkitStatus::Invalid, error.to_string()),
        Err(_) => (NormkitStatus::Internal, "normkit panicked, and said why on stderr".into()),
    };
    // A thread that is ending has nowhere to keep it.
    let _ = MESSAGE.try_with(|kept| kept.replace(CString::new(message).unwrap_or_default()));
    status
}

pub fn required<T>(name: &'static str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(name, "a pointer", "null"))
}
