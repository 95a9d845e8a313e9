//! A message of a link between clusters, as either end reads it. Nothing may panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Without the version, nearly every input would be refused at its first byte.
    let _ = weirline_links::read_any(&[&[1], input].concat().into());
});
