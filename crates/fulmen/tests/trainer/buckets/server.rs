//! A real S3 server, in a network namespace of its own.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fulmen::prelude::*;

use crate::support::process::{HOSTS, run_part_under};

pub(super) const KEY_ID: &str = "test-key-id";
pub(super) const SECRET: &str = "test-secret-key";
const ENDPOINT: &str = "http://127.0.0.1:8333";

/// Runs the calling test's part `test`, with the variables that lead to the server.
pub(super) fn run_in_namespace() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let variables = [
        format!("AWS_ACCESS_KEY_ID={KEY_ID}"),
        format!("AWS_SECRET_ACCESS_KEY={SECRET}"),
        format!("AWS_ENDPOINT_URL={ENDPOINT}"),
        "FULMEN_STORE_LEASE=0.5".to_owned(),
        format!("XDG_CACHE_HOME={}", folder.path().join("cache").display()),
    ];
    let is_foreign = |name: &String| name.starts_with("AWS_") || name.to_lowercase().ends_with("_proxy");
    let foreign =
        std::env::vars().map(|(name, _)| name).filter(is_foreign).map(|name| format!("--unset={name}"));
    let clean = Vec::from_iter(["env".to_owned()].into_iter().chain(foreign));
    let words = Vec::from_iter(clean.iter().chain(&variables).map(String::as_str).chain([HOSTS, "1"]));
    run_part_under(&words, "test", folder.path()).assert_success();
    Ok(())
}

pub(super) struct Server {
    data: PathBuf,
    process: Child,
}

impl Server {
    /// It has the bucket `runs`.
    pub(super) fn start(folder: &Path) -> Self {
        let data = folder.join("server");
        fs::create_dir_all(&data).unwrap();
        let options = "server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=256 -volume.max=50 \
                       -master.electionTimeout=200ms -master.resumeState -master.telemetry=false";
        // It also listens on sockets in /tmp, under names that all servers share.
        let script = format!(r#"mount --bind "$0" /tmp && exec weed {options} -dir=/tmp"#);
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &script]).arg(&data).current_dir(&data);
        let server =
            Self { process: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), data };
        let deadline = Instant::now() + Duration::from_secs(90);
        while !server.request("ready", &["--request", "PUT", "--data", "yes"]).status.success() {
            assert!(Instant::now() < deadline, "the server did not come up");
            thread::sleep(Duration::from_millis(100));
        }
        server
    }

    pub(super) fn kill(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }

    pub(super) fn restart(&mut self) {
        *self = Self::start(self.data.parent().unwrap());
    }

    /// Through another client than Fulmen's.
    fn request(&self, key: &str, options: &[&str]) -> Output {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--max-time", "30", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.args([
            "--user",
            &format!("{KEY_ID}:{SECRET}"),
            "--header",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]);
        curl.args(options).arg(format!("{ENDPOINT}/runs/{key}")).output().unwrap()
    }

    pub(super) fn get(&self, key: &str) -> Option<Vec<u8>> {
        Some(self.request(key, &[])).filter(|answer| answer.status.success()).map(|answer| answer.stdout)
    }

    pub(super) fn json(&self, key: &str) -> serde_json::Value {
        self.get(key).map_or_else(Default::default, |bytes| serde_json::from_slice(&bytes).unwrap())
    }

    pub(super) fn put(&self, key: &str, path: &Path) {
        if path.is_file() {
            return assert!(self.request(key, &["--upload-file", path.to_str().unwrap()]).status.success());
        }
        for entry in path.read_dir().unwrap().map(Result::unwrap) {
            self.put(&format!("{key}/{}", entry.file_name().display()), &entry.path());
        }
    }

    pub(super) fn delete(&self, key: &str) {
        assert!(self.request(key, &["--request", "DELETE"]).status.success());
    }

    pub(super) fn keys(&self, prefix: &str) -> Vec<String> {
        let prefix = prefix.replace('/', "%2F");
        let listing = String::from_utf8(self.get(&format!("?list-type=2&prefix={prefix}")).unwrap()).unwrap();
        listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0.to_owned()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
