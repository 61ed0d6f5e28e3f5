//! Makes each page of the manual a doctest.

macro_rules! pages {
    ($($(#[$condition:meta])* $module:ident: $file:literal,)*) => {
        $(
            #[cfg(doctest)]
            $(#[$condition])*
            #[doc = include_str!($file)]
            mod $module {}
        )*

        #[test]
        fn every_page_is_listed() {
            for entry in std::fs::read_dir(env!("CARGO_MANIFEST_DIR")).unwrap() {
                let name = entry.unwrap().file_name().into_string().unwrap();
                assert!(!name.ends_with(".md") || [$($file),*].contains(&&*name), "add {name} to {}", file!());
            }
        }
    };
}

pages! {
    readme: "../README.md",
    accelerators: "accelerators.md",
    architecture: "architecture.md",
    callbacks: "callbacks.md",
    checkpoints: "checkpoints.md",
    clusters: "clusters.md",
    coming_from: "coming-from.md",
    command_line: "command-line.md",
    data: "data.md",
    examples: "examples.md",
    #[cfg(all(feature = "images", feature = "models", feature = "parquet"))]
    files: "files.md",
    glossary: "glossary.md",
    kernels: "kernels.md",
    large_models: "large-models.md",
    loggers: "loggers.md",
    lost_ranks: "lost-ranks.md",
    manual_optimization: "manual-optimization.md",
    nvidia: "nvidia.md",
    object_stores: "object-stores.md",
    performance: "performance.md",
    platforms: "platforms.md",
    precision: "precision.md",
    #[cfg(feature = "models")]
    pretrained: "pretrained.md",
    strategies: "strategies.md",
    sweeps: "sweeps.md",
    tasks: "tasks.md",
    tpu_and_ipu: "tpu-and-ipu.md",
    trainer: "trainer.md",
}
