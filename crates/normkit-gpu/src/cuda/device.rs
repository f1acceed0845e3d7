//! A CUDA device, and the kernels loaded on it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_int};
use std::sync::{Mutex, PoisonError, RwLock};

use normkit::Result;

use super::cache::Compiler;
use super::driver::{self, Driver, Handle};
use super::stream::Stream;
use crate::kernel::Variant;
use crate::launch::KernelId;
use crate::{Gpu, self_test};

/// A CUDA device. There is one value for each, which lasts as long as the process.
#[derive(Debug)]
pub struct Device {
    pub(super) name: String,
    pub(super) processors: usize,
    /// Whether it can allocate and free in the order of a stream.
    pub(super) has_pools: bool,
    pub(super) driver: &'static Driver,
    driver_version: c_int,
    compiler: Compiler,
    context: Handle,
    kernels: RwLock<Kernels>,
}

#[derive(Debug, Default)]
struct Kernels {
    ids: HashMap<Variant, KernelId>,
    functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug)]
pub struct Function {
    pub handle: Handle,
    pub variant: Variant,
    pub shared_bytes: u32,
}

impl Device {
    /// The device with this number, or why it cannot be used.
    ///
    /// The first use of a device compiles a few tiny calls and compares their results with the
    /// CPU's. That verdict is cached with the kernels.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        /// Each with whether it has passed its test.
        static DEVICES: Mutex<BTreeMap<usize, (&Device, bool)>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        let device = match devices.get(&ordinal) {
            Some(&(device, true)) => return Ok(device),
            Some(&(device, false)) => device,
            None => Box::leak(Box::new(Self::open(ordinal)?)),
        };
        let verdict = device.test();
        devices.insert(ordinal, (device, verdict.is_ok()));
        verdict.map(|()| device)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let (mut device, mut context, mut name) = (0, 0, [0u8; 256]);
        let mut driver_version = c_int::MAX;
        let ordinal = ordinal.try_into().unwrap_or(c_int::MAX);
        // SAFETY: each call writes only through its first argument, within the length given.
        unsafe {
            driver.check((driver.init)(0))?;
            driver.check(driver.version.map_or(0, |version| version(&raw mut driver_version)))?;
            driver.check((driver.device)(&raw mut device, ordinal))?;
            driver.check((driver.device_name)(name.as_mut_ptr(), 255, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes only `value`.
            let status = unsafe { (driver.attribute)(&raw mut value, which, device) };
            driver.check(status).map(|()| value as u32)
        };
        let capability =
            10 * attribute(driver::CAPABILITY_MAJOR)? + attribute(driver::CAPABILITY_MINOR)?;
        let compiler = Compiler::new(capability, driver_version as u32 / 1000)?;
        // SAFETY: it writes only `context`.
        driver.check(unsafe { (driver.retain_context)(&raw mut context, device) })?;
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            processors: attribute(driver::MULTIPROCESSOR_COUNT)? as usize,
            has_pools: attribute(driver::MEMORY_POOLS_SUPPORTED)? != 0,
            driver,
            driver_version,
            compiler,
            context,
            kernels: RwLock::default(),
        })
    }

    /// The test has a stream of its own, so that it neither waits for the caller's nor enters a
    /// graph that is being captured.
    fn test(&'static self) -> Result<()> {
        let run = || {
            let mut stream = 0;
            if let Some(create) = self.driver.create_stream {
                // SAFETY: it writes only `stream`.
                self.call(|_| unsafe { create(&raw mut stream, driver::NON_BLOCKING) })?;
            }
            let faults = self_test::disagreement(Gpu::new(Stream::new(self, stream, None)));
            // SAFETY: nothing is left that names the stream.
            self.call(|at| unsafe { at.destroy_stream.map_or(0, |end| end(stream)) }).and(faults)
        };
        self.compiler.verdict(&self.name, self.driver_version, || self.outside_capture(run))
    }

    /// Lets this thread do what a graph's capture would otherwise forbid, and not record.
    fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(exchange_mode) = self.driver.exchange_capture_mode else { return work() };
        let mut mode = driver::CAPTURE_MODE_RELAXED;
        // SAFETY: it reads and writes only `mode`.
        let mut exchange = || self.call(|_| unsafe { exchange_mode(&raw mut mode) });
        exchange()?;
        let outcome = work();
        exchange().and(outcome)
    }

    /// Calls the driver with this device's context current, and then restores the thread's own.
    pub(super) fn status_of(&self, call: impl FnOnce(&Driver) -> c_int) -> Result<c_int> {
        let (driver, mut current) = (self.driver, 0);
        // SAFETY: the calls write only `current`, and the context is retained for good.
        unsafe {
            driver.check((driver.current_context)(&raw mut current))?;
            if current == self.context {
                return Ok(call(driver));
            }
            driver.check((driver.push_context)(self.context))?;
            let status = call(driver);
            driver.check((driver.pop_context)(&raw mut current)).map(|()| status)
        }
    }

    pub(super) fn call(&self, call: impl FnOnce(&Driver) -> c_int) -> Result<()> {
        self.driver.check(self.status_of(call)?)
    }

    pub(super) fn function(&self, kernel: KernelId) -> Function {
        self.kernels.read().unwrap_or_else(PoisonError::into_inner).functions[kernel]
    }

    pub(super) fn find(&self, variant: &Variant) -> Option<KernelId> {
        self.kernels.read().unwrap_or_else(PoisonError::into_inner).ids.get(variant).copied()
    }

    pub(super) fn load(&self, variant: &Variant) -> Result<KernelId> {
        let binary = self.compiler.binary(variant)?;
        let name = CString::new(variant.name()).expect("a name without NUL");
        let (mut module, mut handle) = (0, 0);
        // SAFETY: the image is what NVRTC made, and the calls write only their first arguments.
        self.outside_capture(|| unsafe {
            self.call(|at| (at.load_module)(&raw mut module, binary.image.as_ptr()))?;
            self.call(|at| (at.function)(&raw mut handle, module, name.as_ptr()))
        })?;
        let Kernels { ids, functions } =
            &mut *self.kernels.write().unwrap_or_else(PoisonError::into_inner);
        functions.push(Function { handle, variant: *variant, shared_bytes: binary.shared_bytes });
        Ok(*ids.entry(*variant).or_insert(functions.len() - 1))
    }
}
