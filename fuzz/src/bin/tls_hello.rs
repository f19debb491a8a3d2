#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| aenv_fuzz::tls_hello(bytes));
