//! Compiled kernels and devices' verdicts on disk. An entry appears whole or not at all, and
//! carries a checksum.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use normkit::backend::normal_tail;
use normkit::{Error, Result};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::nvrtc::Nvrtc;
use crate::kernel::{SOURCES, Variant, cuda_source};

pub struct Binary {
    pub image: Vec<u8>,
    pub shared_bytes: u32,
}

/// NVRTC for one compute capability, behind the cache.
#[derive(Debug)]
pub struct Compiler {
    nvrtc: &'static Nvrtc,
    capability: u32,
}

impl Compiler {
    /// For a driver that runs the code of CUDA versions up to `newest`.
    pub fn new(capability: u32, newest: u32) -> Result<Self> {
        // CUDA 13 compiles for nothing before Turing.
        let newest = if capability < 75 { newest.min(12) } else { newest };
        Ok(Self { nvrtc: Nvrtc::get(newest)?, capability })
    }

    pub fn binary(&self, variant: &Variant) -> Result<Binary> {
        let mut image = self.cached(&format!("{variant:?}"), || {
            let (source, shared_bytes) = cuda_source(*variant, self.capability)?;
            let image = self.nvrtc.compile(&source, &Nvrtc::options(self.capability))?;
            Ok([&image[..], &(shared_bytes as u32).to_le_bytes()].concat())
        })?;
        let shared_bytes = u32::from_le_bytes(*image.last_chunk().expect("added above"));
        image.truncate(image.len() - 4);
        Ok(Binary { image, shared_bytes })
    }

    /// Fails if `test` finds a disagreement, or has found one with this device and driver. An error
    /// of its own, such as a lack of memory, is no verdict.
    pub fn verdict(
        &self,
        device: &str,
        driver: i32,
        test: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<()> {
        let name = format!("the verdict on {device} with the driver {driver}");
        match &self.cached(&name, || Ok(test()?.unwrap_or_default().into_bytes()))?[..] {
            [] => Ok(()),
            fault => Err(Error::Device(format!(
                "on {device}, the kernels disagree with the CPU: {}",
                String::from_utf8_lossy(fault)
            ))),
        }
    }

    fn cached(&self, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let (options, sources) = (Nvrtc::options(self.capability), SOURCES.concat());
        let origin =
            (env!("CARGO_PKG_VERSION"), self.nvrtc.version, [false, true].map(normal_tail));
        let key = xxh3_128(format!("{origin:?}{options:?}{name}{sources}").as_bytes());
        let chosen =
            env::var_os("NORMKIT_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
        let directory = chosen.or_else(|| Some(dirs::cache_dir()?.join("normkit").join("kernels")));
        cached(directory.as_deref(), key, make)
    }
}

fn cached(
    directory: Option<&Path>,
    key: u128,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(directory) = directory else { return make() };
    let path = directory.join(format!("{key:032x}"));
    if let Some(body) = fs::read(&path).ok().and_then(|entry| decode(&entry, key)) {
        return Ok(body);
    }
    let body = make()?;
    // A cache that cannot be written costs only time.
    let _ = write(directory, &path, &encode(&body, key));
    Ok(body)
}

fn write(directory: &Path, path: &Path, entry: &[u8]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(entry)?;
    file.persist(path)?;
    Ok(())
}

fn checksum(body: &[u8], key: u128) -> [u8; 8] {
    xxh3_64_with_seed(body, key as u64).to_le_bytes()
}

fn encode(body: &[u8], key: u128) -> Vec<u8> {
    [body, &checksum(body, key)].concat()
}

fn decode(entry: &[u8], key: u128) -> Option<Vec<u8>> {
    let (body, sum) = entry.split_last_chunk()?;
    (checksum(body, key) == *sum).then(|| body.to_vec())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn sample() -> Vec<u8> {
        (0..=255).cycle().take(100_000).collect()
    }

    /// Whether the entry had to be compiled.
    fn compiles(directory: &Path) -> bool {
        let mut compiled = false;
        let compile = || {
            compiled = true;
            Ok(sample())
        };
        assert_eq!(cached(Some(directory), 7, compile), Ok(sample()));
        compiled
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let directory = tempfile::tempdir().unwrap();
        let (directory, whole) = (directory.path(), encode(&sample(), 7));
        assert!(compiles(directory));
        let mut flipped = whole.clone();
        flipped[500] ^= 1;
        for damaged in [&[][..], &whole[..whole.len() - 1], &flipped, &encode(&sample(), 8)] {
            assert!(!compiles(directory));
            fs::write(directory.join(format!("{:032x}", 7)), damaged).unwrap();
            assert!(compiles(directory));
        }
    }

    #[test]
    fn concurrent_writers_leave_one_whole_entry() {
        let directory = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| compiles(directory.path()));
            }
        });
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
        assert!(!compiles(directory.path()));
    }

    #[test]
    fn a_cache_that_cannot_be_written_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(compiles(file.path()) && compiles(file.path()));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_verdict_is_kept_for_its_device_and_driver_but_an_error_is_not() -> Result<()> {
        let (compiler, device) = (Compiler::new(90, u32::MAX)?, format!("{:?}", SystemTime::now()));
        let verdict = |driver, found: Result<Option<&str>>| {
            compiler.verdict(&device, driver, || Ok(found?.map(String::from)))
        };
        let out_of_memory = || Error::OutOfMemory { bytes: 1 };
        assert_eq!(verdict(1, Err(out_of_memory())), Err(out_of_memory()));
        assert_eq!((verdict(1, Ok(None)), verdict(1, Ok(Some("y")))), (Ok(()), Ok(())));
        let refusal = verdict(2, Ok(Some("y"))).unwrap_err();
        assert!(refusal.to_string().ends_with("the kernels disagree with the CPU: y"));
        assert_eq!(verdict(2, Ok(None)), Err(refusal));
        Ok(())
    }
}
