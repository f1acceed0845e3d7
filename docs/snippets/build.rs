//! Makes a test of each Rust snippet in the README and the manual.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut pages = vec![Path::new("../../README.md").to_owned()];
    pages.extend(fs::read_dir("..")?.flatten().map(|entry| entry.path()));
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    println!("cargo::rerun-if-changed=..\ncargo::rerun-if-changed=../../README.md");
    let mut tests = String::new();
    for page in pages {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        for (index, rest) in fs::read_to_string(&page)?.split("```rust\n").skip(1).enumerate() {
            let snippet = rest.split("```").next().unwrap_or_default();
            let ignored =
                if snippet.contains("Gpu::") { "#[ignore = \"needs a GPU\"]" } else { "" };
            writeln!(
                tests,
                "#[test] {ignored} fn {name}_{index}() -> Outcome {{\n{snippet}Ok(()) }}"
            )?;
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("snippets.rs"), tests)?)
}
