//! The functions of NVIDIA's driver that the launcher calls.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::Library;
use normkit::{Error, Result};

use super::library::{functions, reason};

/// `libcuda.so`, with no version, may be the toolkit's stub.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A context, a module, a function or a stream.
pub type Handle = usize;

/// Values of `CUdevice_attribute`.
pub const MULTIPROCESSOR_COUNT: c_int = 16;
pub const CAPABILITY_MAJOR: c_int = 75;
pub const CAPABILITY_MINOR: c_int = 76;
pub const MEMORY_POOLS_SUPPORTED: c_int = 115;

pub const OUT_OF_MEMORY: c_int = 2;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
/// A stream that does not wait for the default one.
pub const NON_BLOCKING: c_uint = 1;

functions! {
    /// As `cuda.h` declares them.
    Driver {
        init = cuInit(c_uint);
        error_name = cuGetErrorName(c_int, *mut *const c_char);
        device = cuDeviceGet(*mut c_int, c_int);
        device_name = cuDeviceGetName(*mut u8, c_int, c_int);
        attribute = cuDeviceGetAttribute(*mut c_int, c_int, c_int);
        retain_context = cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        current_context = cuCtxGetCurrent(*mut Handle);
        push_context = cuCtxPushCurrent_v2(Handle);
        pop_context = cuCtxPopCurrent_v2(*mut Handle);
        load_module = cuModuleLoadData(*mut Handle, *const u8);
        function = cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        launch = cuLaunchKernel(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
            *mut *mut c_void, *mut *mut c_void
        );
        synchronize = cuStreamSynchronize(Handle);
        allocate_in_order = cuMemAllocAsync(*mut u64, usize, Handle);
        free_in_order = cuMemFreeAsync(u64, Handle);
        upload = cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
        download = cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
        copy = cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
        fill = cuMemsetD8Async(u64, u8, usize, Handle);
    }
    // An emulator of the driver has no graphs or second stream, and may leave these out.
    optional {
        version = cuDriverGetVersion(*mut c_int);
        exchange_capture_mode = cuThreadExchangeStreamCaptureMode(*mut c_int);
        create_stream = cuStreamCreate(*mut Handle, c_uint);
        destroy_stream = cuStreamDestroy_v2(Handle);
        allocate = cuMemAlloc_v2(*mut u64, usize);
        free = cuMemFree_v2(u64);
    }
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<std::result::Result<Driver, String>> = LazyLock::new(|| {
            // SAFETY: the driver is safe to load, and those are its functions' types.
            unsafe { Driver::bind(Library::new(LIBRARY).map_err(|error| reason(&error))?) }
        });
        DRIVER.as_ref().map_err(|reason| {
            Error::Device(format!("cannot use NVIDIA's driver, {LIBRARY}: {reason}"))
        })
    }

    pub fn check(&self, status: c_int) -> Result<()> {
        match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => return Err(Error::OutOfMemory { bytes: 0 }),
            _ => {}
        }
        let mut name = ptr::null();
        // SAFETY: it writes only `name`, which is then null or a static string.
        let name = unsafe {
            (self.error_name)(status, &raw mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(Error::Device(format!("CUDA: {} ({status})", name.to_string_lossy())))
    }
}
