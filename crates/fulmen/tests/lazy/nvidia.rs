//! What `xla` asks of an NVIDIA host before it starts, with stand-ins for the driver, the libraries and the plugin.

use crate::mock_driver::{DRIVER, library};
use crate::process::Scratch;

/// It says that it was built for CUDA 13.0, and can do nothing else.
const PLUGIN: &str = r#"
    struct { long size; void *next; const char *name; long length, type, value, count; } version =
        {56, 0, "cuda_version", 12, 1, 13000, 1};
    void *initialize() { return 0; }
    void *attributes(long *arguments) { arguments[2] = (long)&version, arguments[3] = 1; return 0; }
    struct { int head[10]; void *functions[5]; } api = {{80, [9] = 99}, {[3] = initialize, attributes}};
    void *GetPjrtApi(void) { return &api; }
"#;

#[test]
fn each_missing_part_is_named_with_its_remedy() {
    let scratch = Scratch::new();
    library(&scratch, "packages/jax_plugins/xla_cuda13/xla_cuda_plugin.so", PLUGIN);
    let assert_says = |flags: &str, parts: &[&str]| {
        let mut command = scratch.command(&format!("classify --accelerator xla {flags}"));
        command.env_remove("FULMEN_PJRT_PLUGIN").env("PYTHONPATH", scratch.path("packages"));
        let output = command.env("LD_LIBRARY_PATH", scratch.path("system")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && parts.iter().all(|part| said.contains(part)),
            "{parts:?} in {said}"
        );
    };
    let install_driver =
        |setting: &str| library(&scratch, "system/libcuda.so.1", &format!("#define {setting}\n{DRIVER}"));

    install_driver("GPUS 0");
    assert_says("", &["xla_cuda13/xla_cuda_plugin.so", "lists no GPU", "CUDA_VISIBLE_DEVICES"]);
    install_driver("VERSION 12040");
    assert_says("--devices 1", &["plugin for CUDA 13.0", "supports only CUDA 12.4", "jax[cuda12]"]);
    install_driver("VERSION 13000");
    assert_says("--devices 3", &["3", "2"]);
    for name in ["cudart.so.13", "cublasLt.so.13", "cublas.so.13", "nvrtc.so.13", "cudnn.so.9"] {
        // The host may have a real one.
        let file = format!("packages/nvidia/any/lib/lib{name}");
        scratch.write(&file, "damaged");
        assert_says("--devices 1", &[&format!("cannot load lib{name}"), "jax[cuda13]"]);
        library(&scratch, &file, "int nothing;");
    }
    scratch.write("packages/nvidia/any/lib/libnccl.so.2", "damaged");
    assert_says("--devices 2", &["cannot load libnccl.so.2", "devices = 1"]);
    assert_says("--devices 1", &["lacks PJRT_Client_Create"]);
}

#[test]
fn a_check_needs_a_known_card_and_the_cuda_plugin() {
    let scratch = Scratch::new();
    for (card, remedy) in [("h1000", "give `h100`"), ("H100", "needs XLA's CUDA plugin")] {
        let output =
            scratch.command("classify --accelerator xla").env("FULMEN_XLA_CHECK", card).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && said.contains(remedy), "{said}");
    }
}
