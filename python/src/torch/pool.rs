//! PyTorch's own threads, through the stable C interface of the library that it has loaded.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::OnceLock;

use libloading::{Library, library_filename};
use normkit::Executor;

type Callback = extern "C" fn(begin: i64, end: i64, context: *mut c_void);

#[derive(Clone, Copy)]
pub struct Pool {
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Callback, *mut c_void) -> i32,
    get_num_threads: unsafe extern "C" fn(*mut u32) -> i32,
}

impl Pool {
    /// `package` is the directory of the `torch` package, which must have been imported.
    pub fn load(package: &Path) -> Result<Self, libloading::Error> {
        let name = library_filename("torch_cpu");
        // SAFETY: the library is loaded already, so no initialiser runs, and it is never unloaded.
        // The two signatures are those of `torch/csrc/stable/c/shim.h`.
        unsafe {
            // Distributions keep the library outside the package; its bare name finds it then.
            let library =
                Library::new(package.join("lib").join(&name)).or_else(|_| Library::new(name))?;
            let library = Box::leak(Box::new(library));
            Ok(Self {
                parallel_for: *library.get("torch_parallel_for")?,
                get_num_threads: *library.get("torch_get_num_threads")?,
            })
        }
    }
}

struct Work<'a> {
    job: &'a (dyn Fn(usize) + Sync),
    /// A panic must not unwind through C++, so it waits here for the calling thread.
    panic: OnceLock<std::sync::Mutex<Box<dyn Any + Send>>>,
}

extern "C" fn run_range(begin: i64, end: i64, context: *mut c_void) {
    // SAFETY: `run` passes its `Work`, which outlives the parallel loop.
    let work = unsafe { &*context.cast::<Work>() };
    let jobs = AssertUnwindSafe(|| (begin as usize..end as usize).for_each(work.job));
    if let Err(payload) = panic::catch_unwind(jobs) {
        work.panic.get_or_init(|| payload.into());
    }
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        let mut threads = 1;
        // SAFETY: it writes one integer.
        unsafe { (self.get_num_threads)(&raw mut threads) };
        threads as usize
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        let work = Work { job, panic: OnceLock::new() };
        let context = (&raw const work).cast_mut().cast();
        // SAFETY: the loop returns only when every callback has, and `Work` is `Sync`.
        let status = unsafe { (self.parallel_for)(0, jobs as i64, 1, run_range, context) };
        if let Some(payload) = work.panic.into_inner() {
            panic::resume_unwind(payload.into_inner().expect("never locked"));
        }
        assert_eq!(status, 0, "PyTorch could not run a parallel loop");
    }
}
