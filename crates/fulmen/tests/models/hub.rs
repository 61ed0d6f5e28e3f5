//! Downloads, from a stand-in for the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use fulmen::models::AutoCausalLm;
use sha2::{Digest, Sha256};

use crate::process::Scratch;
use crate::tiny::{llama, logged, with_language_model, write_in_shards};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_for_the_test";

/// Serves the folder `base` as every model of `acme`. Some names make it misbehave.
struct Hub {
    endpoint: String,
    /// The method and the file of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start(scratch: &Scratch) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let (folder, requests) = (scratch.path("base"), hub.requests.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (folder, requests) = (folder.clone(), requests.clone());
                thread::spawn(move || answer(stream, &folder, &requests));
            }
        });
        hub
    }

    fn llm(&self, scratch: &Scratch, flags: &str) -> Command {
        let mut command = scratch
            .command(&format!("llm --data a.txt --context 8 --max-steps 2 --log-every-n-steps 1 {flags}"));
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING"))
        {
            command.env_remove(name);
        }
        command
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", scratch.path("home"))
            .env("NO_PROXY", "127.0.0.1");
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut stream: TcpStream, folder: &Path, requests: &Mutex<Vec<String>>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let lines: Vec<_> = lines.collect();
    let [method, "", owner, model, "resolve", _, name, ..] =
        lines[0].split([' ', '/']).collect::<Vec<_>>()[..]
    else {
        panic!("an unexpected request: {}", lines[0]);
    };
    requests.lock().unwrap().push(format!("{method} {name}"));
    let is_authorized = lines.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let (status, code, mut body) = match fs::read(folder.join(name)) {
        _ if owner != "acme" => (401, "RepoNotFound", Vec::new()),
        _ if model == "gated" && !is_authorized => (401, "GatedRepo", Vec::new()),
        Ok(body) => (200, "", body),
        Err(_) => (404, "EntryNotFound", Vec::new()),
    };
    let (length, etag) = (body.len(), Sha256::digest(&body));
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\nETag: \"{etag:x}\"\r\n"
    )?;
    write!(stream, "X-Repo-Commit: {COMMIT}\r\nX-Error-Code: {code}\r\n\r\n")?;
    match model {
        _ if method == "HEAD" => body.clear(),
        _ if !name.ends_with(".safetensors") => {}
        "cut" | "stalled" => body.truncate(length / 2),
        "corrupt" => body[length - 1] ^= 1,
        _ => {}
    }
    stream.write_all(&body)?;
    if model == "stalled" && method == "GET" && body.len() < length {
        // Until the client has gone.
        std::io::copy(&mut stream, &mut std::io::sink())?;
    }
    Ok(())
}

#[track_caller]
fn assert_ends(command: &mut Command, code: i32, parts: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    assert!(
        parts.iter().all(|part| stderr.contains(part)) && !stderr.contains("panicked"),
        "{parts:?} in {stderr}"
    );
}

fn blobs(scratch: &Scratch, model: &str) -> Vec<PathBuf> {
    let folder = scratch.path(&format!("home/hub/models--acme--{model}/blobs"));
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn one_of_several_ranks_downloads_each_shard_and_the_cache_then_serves_alone() {
    let scratch = with_language_model(&llama());
    write_in_shards::<AutoCausalLm>(&scratch, "base", &llama(), 50_000);
    let hub = Hub::start(&scratch);
    let flags = "--model acme/tiny --devices 3 --strategy ddp --global-batch-size 4 --run-dir a --export out";
    assert_ends(&mut hub.llm(&scratch, flags), 0, &[]);
    let mut downloads = hub.take_requests();
    downloads.retain(|request| request.starts_with("GET") && request.ends_with(".safetensors"));
    assert_eq!(downloads, ["GET model-00001-of-00002.safetensors", "GET model-00002-of-00002.safetensors"]);
    assert!(scratch.path(&format!("home/hub/models--acme--tiny/snapshots/{COMMIT}/tokenizer.json")).exists());
    assert_eq!(scratch.read("out/tokenizer.json"), scratch.read("base/tokenizer.json"));

    assert_ends(hub.llm(&scratch, "--model acme/tiny --run-dir b").env("HF_HUB_OFFLINE", "1"), 0, &[]);
    assert_ends(
        hub.llm(&scratch, "--model acme/other").env("HF_HUB_OFFLINE", "1"),
        1,
        &["not in the cache", "HF_HUB_OFFLINE"],
    );
    assert_eq!(hub.take_requests(), [""; 0]);
    assert_ends(&mut hub.llm(&scratch, "--model base --run-dir c"), 0, &[]);
    assert_eq!(logged(&scratch, "b", "train_loss"), logged(&scratch, "c", "train_loss"));

    // A server that hangs up on everyone stands in for no network.
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", deaf.local_addr().unwrap());
    thread::spawn(move || deaf.incoming().for_each(drop));
    assert_ends(
        hub.llm(&scratch, "--model acme/tiny").env("HF_ENDPOINT", &endpoint),
        0,
        &["using the cached"],
    );
    assert_ends(
        hub.llm(&scratch, "--model acme/other").env("HF_ENDPOINT", &endpoint),
        1,
        &["out of reach", "HF_ENDPOINT"],
    );

    // On a new machine, a checkpoint with every weight needs none from the Hub.
    fs::remove_dir_all(scratch.path("home")).unwrap();
    assert_ends(
        &mut hub.llm(&scratch, "--model acme/tiny --run-dir b --resume auto --max-steps 3"),
        0,
        &["resuming"],
    );
    assert!(hub.take_requests().iter().all(|request| !request.contains("safetensors")));
}

#[test]
fn what_cannot_be_downloaded_is_explained_and_leaves_no_partial_file() {
    let scratch = with_language_model(&llama());
    let hub = Hub::start(&scratch);
    assert_ends(
        &mut hub.llm(&scratch, "--model nobody/tiny"),
        1,
        &["`nobody/tiny`", "no such model", "HF_TOKEN"],
    );
    assert_ends(&mut hub.llm(&scratch, "--model ../tiny"), 1, &["no such folder"]);
    assert_ends(&mut hub.llm(&scratch, "--model acme/gated"), 1, &["gated", "accept its terms", "HF_TOKEN"]);
    assert_ends(hub.llm(&scratch, "--model acme/gated").env("HF_TOKEN", TOKEN), 0, &[]);

    for (model, part) in [("cut", "broke off"), ("corrupt", "another checksum"), ("stalled", "sent nothing")]
    {
        let mut command = hub.llm(&scratch, &format!("--model acme/{model} --export out"));
        assert_ends(command.env("HF_HUB_DOWNLOAD_TIMEOUT", "5"), 1, &["model.safetensors", part]);
        assert_eq!(blobs(&scratch, model).len(), 2, "only the configuration and the tokenizer are left");
        assert!(!scratch.path("out").exists());
    }

    fs::rename(scratch.path("base/model.safetensors"), scratch.path("base/pytorch_model.bin")).unwrap();
    assert_ends(&mut hub.llm(&scratch, "--model acme/pickled"), 1, &["only pickled weights"]);
    assert!(!hub.take_requests().contains(&"GET pytorch_model.bin".to_owned()));
    write_in_shards::<AutoCausalLm>(&scratch, "sharded", &llama(), 50_000);
    for name in ["model.safetensors.index.json", "model-00001-of-00002.safetensors"] {
        fs::copy(scratch.path("sharded").join(name), scratch.path("base").join(name)).unwrap();
    }
    assert_ends(
        &mut hub.llm(&scratch, "--model acme/incomplete"),
        1,
        &["model-00002-of-00002", "not in its folder"],
    );
}
