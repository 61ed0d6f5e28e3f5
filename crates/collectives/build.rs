//! Compiles the C interface to Gloo, whose own is C++.

fn main() {
    println!("cargo::rerun-if-changed=src/ring/gloo.cc");
    #[cfg(feature = "gloo")]
    {
        let mut build = cc::Build::new();
        if let Err(error) = build.cpp(true).std("c++17").file("src/ring/gloo.cc").try_compile("fulmen_gloo") {
            println!(
                "cargo::error=the feature `gloo` needs a C++ compiler and Gloo (Debian: libgloo-dev): {error}"
            );
        }
        println!("cargo::rustc-link-lib=gloo");
    }
}
