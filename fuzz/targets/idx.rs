#![no_main]

// The first bytes decide which parser gets the rest.
libfuzzer_sys::fuzz_target!(|rest: &[u8]| {
    let _ = lockstep_formats::Source::new("").decode(&[b"\0\0", rest].concat(), None);
});
