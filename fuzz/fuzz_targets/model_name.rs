#![no_main]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rotwatch::fuzzing::model_name(bytes));
