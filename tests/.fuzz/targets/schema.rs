//! Two JSON Schemas and some data, a line each: whatever compiles is checked and compared within the time limit.

#![no_main]

use weirline_schema::{CompiledSchema, check_compatible};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [old, new, data] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let (Ok(compiled), Ok(_)) = (CompiledSchema::new(old), CompiledSchema::new(new)) else { return };
    let _ = compiled.check(data.as_bytes(), &mut (1 << 20));
    let _ = check_compatible(old, new);
    assert!(check_compatible(old, "true").is_ok());
});
