//! Compiled kernels on disk. An entry appears whole or not at all, and carries a checksum.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use normkit::Result;
use normkit::backend::normal_tail;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::nvrtc::Nvrtc;
use crate::kernel::{SOURCES, Variant, cuda_source};

#[derive(Debug, PartialEq)]
pub struct Binary {
    pub image: Vec<u8>,
    pub shared_bytes: u32,
}

/// The kernel from the cache, or else compiled and added to it.
pub fn binary(variant: &Variant, capability: u32) -> Result<Binary> {
    let nvrtc = Nvrtc::get()?;
    let options = Nvrtc::options(capability);
    let origin = (env!("CARGO_PKG_VERSION"), nvrtc.version, normal_tail(variant.double));
    let key = xxh3_128(format!("{origin:?}{options:?}{variant:?}{}", SOURCES.concat()).as_bytes());
    let chosen =
        env::var_os("NORMKIT_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
    let directory = chosen.or_else(|| Some(dirs::cache_dir()?.join("normkit").join("kernels")));
    cached(directory.as_deref(), key, || {
        let (source, shared_bytes) = cuda_source(*variant)?;
        Ok(Binary { image: nvrtc.compile(&source, &options)?, shared_bytes: shared_bytes as u32 })
    })
}

fn cached(
    directory: Option<&Path>,
    key: u128,
    compile: impl FnOnce() -> Result<Binary>,
) -> Result<Binary> {
    let Some(directory) = directory else { return compile() };
    let path = directory.join(format!("{key:032x}"));
    if let Some(binary) = fs::read(&path).ok().and_then(|entry| decode(&entry, key)) {
        return Ok(binary);
    }
    let binary = compile()?;
    // A cache that cannot be written costs only time.
    let _ = write(directory, &path, &encode(&binary, key));
    Ok(binary)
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

fn encode(binary: &Binary, key: u128) -> Vec<u8> {
    let body = [&binary.image[..], &binary.shared_bytes.to_le_bytes()].concat();
    [&body[..], &checksum(&body, key)].concat()
}

fn decode(entry: &[u8], key: u128) -> Option<Binary> {
    let (body, sum) = entry.split_last_chunk()?;
    let (image, shared_bytes) = body.split_last_chunk().filter(|_| checksum(body, key) == *sum)?;
    Some(Binary { image: image.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Binary {
        Binary { image: (0..=255).cycle().take(100_000).collect(), shared_bytes: 4096 }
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
}
