//! A kernel's machine code, as `nvdisasm` lists it.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;
use std::process::Command;

pub struct Listing {
    /// Each instruction's name with its modifiers, such as `LDG.E.128`.
    pub instructions: Vec<String>,
    loops: Vec<Range<usize>>,
}

impl Listing {
    pub fn of(image: &[u8]) -> Self {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(image).unwrap();
        let output = Command::new("nvdisasm").args(["-c", "-ndf"]).arg(file.path()).output();
        let output = output.expect("nvdisasm on the PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self::parse(&String::from_utf8_lossy(&output.stdout))
    }

    fn parse(text: &str) -> Self {
        let (mut instructions, mut loops, mut labels) = (Vec::new(), Vec::new(), HashMap::new());
        for line in text.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, instructions.len());
            } else if let Some((_, code)) =
                line.strip_prefix("/*").and_then(|at| at.split_once("*/"))
            {
                let name =
                    code.split([' ', ';']).find(|word| !word.is_empty() && !word.starts_with('@'));
                instructions.extend(name.map(String::from));
                // A branch to a label that has been passed closes a loop.
                let target = code.split(['(', ')']).nth(1).filter(|_| code.contains("BRA"));
                loops
                    .extend(target.and_then(|at| labels.get(at)).map(|&at| at..instructions.len()));
            }
        }
        Self { instructions, loops }
    }

    /// The loops that load vectors from global memory and compute with them.
    pub fn element_loops(&self) -> impl Iterator<Item = &[String]> {
        let bodies = self.loops.iter().map(|range| &self.instructions[range.clone()]);
        bodies
            .filter(|body| count(body, &["LDG"]) > 1 && count(body, &["FADD", "FFMA", "FMUL"]) > 0)
    }
}

/// How many instructions start with one of these.
pub fn count(instructions: &[String], starts: &[&str]) -> usize {
    instructions.iter().filter(|name| starts.iter().any(|start| name.starts_with(start))).count()
}

/// How many of those move 16 bytes or more for each thread.
pub fn count_wide(instructions: &[String], start: &str) -> usize {
    let is_wide = |name: &&String| name.contains(".128") || name.contains(".256");
    instructions.iter().filter(|name| name.starts_with(start)).filter(is_wide).count()
}

#[test]
fn it_finds_a_loop_over_elements() {
    let listing = Listing::parse(
        "/*0000*/ @P0 BRA `(.L_x_1) ;
        .L_x_0:
        /*0010*/ LDG.E.128.CONSTANT R4, desc[UR4][R2.64] ;
        /*0020*/ LDG.E.U8 R8, desc[UR4][R2.64] ;
        /*0030*/ FADD R4, R4, R5 ;
        /*0040*/ @!P0 BRA `(.L_x_0) ;
        .L_x_1:
        /*0050*/ BRA `(.L_x_1);",
    );
    let bodies: Vec<_> = listing.element_loops().collect();
    assert_eq!(bodies, [["LDG.E.128.CONSTANT", "LDG.E.U8", "FADD", "BRA"]]);
    assert_eq!(count_wide(bodies[0], "LDG"), 1);
}
