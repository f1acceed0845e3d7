//! PyTorch's own threads, through the stable C interface of the library that it has loaded.

use std::ffi::c_void;
use std::path::Path;

use libloading::{Library, library_filename};
use normkit::Executor;
use normkit::backend::ForeignJobs;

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

extern "C" fn run_range(begin: i64, end: i64, context: *mut c_void) {
    // SAFETY: the loop passes on the context that it was given.
    unsafe { ForeignJobs::call(context, begin as usize..end as usize) }
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        let mut threads = 1;
        // SAFETY: it writes one integer.
        unsafe { (self.get_num_threads)(&raw mut threads) };
        threads as usize
    }

    fn spins(&self) -> bool {
        true
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        // SAFETY: the loop returns only when every callback has.
        let run = |context| unsafe { (self.parallel_for)(0, jobs as i64, 1, run_range, context) };
        let status = ForeignJobs::lend(job, run);
        assert_eq!(status, 0, "PyTorch could not run a parallel loop");
    }
}
