//! The C interface. `include/weirgate.h` is generated from these files, with their documentation.
//!
//! # Safety
//!
//! Every function has one contract, which the header states: each pointer is null or valid for the
//! call. Pointers to structs are taken as `Option`s of references, which have the same ABI.

#![allow(clippy::missing_safety_doc, reason = "all functions have the contract above")]

mod answer;
mod handle;
mod status;
mod verbs;

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_header_is_current() {
        let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
        let header = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate().unwrap();
        if env::var_os("WRITE_HEADER").is_some() {
            header.write_to_file("include/weirgate.h");
        }
        let mut generated = Vec::new();
        header.write(&mut generated);
        assert!(fs::read("include/weirgate.h").unwrap() == generated, "run this test again with WRITE_HEADER=1");
    }
}
