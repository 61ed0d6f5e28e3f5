//! Uploads runs with the real `wandb sync`, to a stand-in for the server that keeps what arrives.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{env, fs};

use fulmen_core::logger::{Image, Logger, Status};
use fulmen_loggers::WandbLogger;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::tempdir;

use crate::harness::{at, awkward_values, decode_png, hyperparameters, log, open, read, resume, train};
use crate::mock::{Mock, Request, response};
use crate::wandb::logs;

/// What has arrived for one run.
#[derive(Default)]
struct Run {
    /// The last value of each variable of `UpsertBucket`.
    fields: Map<String, Value>,
    history: Vec<String>,
    summary: String,
    files: BTreeMap<String, Vec<u8>>,
    exit_codes: Vec<Value>,
}

/// W&B's JSON has numbers that are not finite, which become strings here.
fn parse(text: &str) -> Value {
    let quoted = ["NaN", "Infinity", "-Infinity"]
        .iter()
        .fold(text.to_owned(), |text, word| text.replace(&format!(":{word}"), &format!(":\"bare {word}\"")));
    serde_json::from_str(&quoted).unwrap()
}

impl Run {
    fn rows(&self) -> Vec<Value> {
        self.history.iter().map(|line| parse(line)).collect()
    }

    /// W&B's step, the trainer's step and the value, for each row that has `key`.
    fn series(&self, key: &str) -> Value {
        let rows = self.rows().into_iter().filter(|row| !row[key].is_null());
        rows.map(|row| json!([row["_step"], row["trainer/global_step"], row[key]])).collect()
    }

    fn config(&self) -> Value {
        parse(self.fields["config"].as_str().unwrap())
    }

    fn media(&self, value: &Value) -> &[u8] {
        let file = &self.files[value["path"].as_str().unwrap()];
        assert_eq!(value["size"], file.len());
        file
    }

    fn graphql(&mut self, request: &Request) -> Value {
        let body = request.json();
        let given = body["variables"].as_object().cloned().unwrap_or_default();
        match body["operationName"].as_str().unwrap_or_default() {
            "UpsertBucket" => {
                self.fields.extend(given.into_iter().filter(|(_, value)| !value.is_null()));
                let entity = json!({ "name": self.fields.get("entity").unwrap_or(&json!("me")) });
                json!({ "upsertBucket": { "bucket": {
                    "id": "storage",
                    "name": self.fields["name"],
                    "project": { "name": self.fields["project"], "entity": entity },
                    "historyLineCount": self.history.len(),
                } } })
            }
            "RunResumeStatus" if self.fields.get("name") == given.get("name") => {
                json!({ "model": { "bucket": {
                "id": "storage",
                "config": self.fields["config"],
                "summaryMetrics": self.summary,
                "historyLineCount": self.history.len(),
                "historyTail": json!(self.history.last().as_slice()).to_string(),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "wandbConfig": r#"{"t":{}}"#,
            } } })
            }
            "CreateRunFiles" => {
                let url = |name: &Value| {
                    format!("http://{}/upload/{}", request.headers["host"], name.as_str().unwrap())
                };
                let names = given["files"].as_array().unwrap().iter();
                let files: Value =
                    names.map(|name| json!({ "name": name, "uploadUrl": url(name) })).collect();
                json!({ "createRunFiles": { "runID": "storage", "uploadHeaders": [], "files": files } })
            }
            _ => json!({ "viewer": { "id": "me", "entity": "me", "username": "me" } }),
        }
    }

    fn stream(&mut self, body: &Value) {
        let lines =
            |file: &str| Vec::<String>::deserialize(&body["files"][file]["content"]).unwrap_or_default();
        self.history.extend(lines("wandb-history.jsonl"));
        if let Some(summary) = lines("wandb-summary.json").pop() {
            self.summary = summary;
        }
        self.exit_codes.extend(body.get("exitcode").cloned());
    }

    fn answer(&mut self, request: &Request) -> String {
        if request.path == "/graphql" {
            return response(200, json!({ "data": self.graphql(request) }));
        } else if request.path.ends_with("/file_stream") {
            self.stream(&request.json());
        } else if let Some(name) = request.path.strip_prefix("/upload/") {
            self.files.insert(name.to_owned(), request.body.clone());
        } else {
            return response(404, "{}");
        }
        response(200, "{}")
    }
}

struct StandIn {
    server: Mock,
    run: Arc<Mutex<Run>>,
}

impl StandIn {
    fn start() -> Self {
        let run = Arc::new(Mutex::new(Run::default()));
        let shared = Arc::clone(&run);
        Self { server: Mock::start(move |request| shared.lock().unwrap().answer(request)), run }
    }

    /// The client gets no settings or credentials of the user's, and reports to no other host.
    fn sync(&self, dir: &Path) -> MutexGuard<'_, Run> {
        let home = tempdir().unwrap();
        let mut command = Command::new("timeout");
        command.args(["120", "python3", "-m", "wandb", "sync"]).arg(dir.join("wandb")).current_dir(&home);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).stdin(Stdio::null());
        command.envs(["HOME", "TMPDIR", "WANDB_DIR"].map(|name| (name, home.path())));
        command.env("WANDB_BASE_URL", &self.server.uri).env("WANDB_API_KEY", "0".repeat(40));
        let output = command.env("WANDB_ERROR_REPORTING", "false").output().unwrap();
        // It exits with 0 even if a run fails to sync.
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && !messages.contains("ERROR") && !messages.contains("WARNING"),
            "{messages}"
        );
        self.run.lock().unwrap()
    }
}

#[test]
#[ignore = "needs wandb"]
fn every_kind_of_value_arrives() {
    let dir = tempdir().unwrap();
    let logger =
        WandbLogger::new().project("digits").entity("team").run_name("first").group("cnns").tag("a").tag("b");
    let mut logger = resume(logger, dir.path(), 0);
    let long = "x".repeat(100_000);
    let values = json!({ "lr": 0.5, "model": { "kind": "cnn" }, "a.b": true, "long": long });
    logger.log_hyperparameters(&hyperparameters(values.clone())).unwrap();
    train(&mut logger, 1..=3000, 0.5);
    log(&mut logger, 3000, &[("nan", f64::NAN), ("high", f64::INFINITY), ("low", f64::NEG_INFINITY)]);
    log(&mut logger, 3000, &[("a.b", 1e-300), ("_step", 0.5), ("'_step", 1.5)]);
    log(&mut logger, 3000, &awkward_values());
    logger.log_text(at(3000), "../note", "\né </pre><script>&amp;").unwrap();
    logger.log_image(at(3000), "val/picture", &Image::new(2, 1, 3, vec![1, 2, 3, 4, 5, 6]).unwrap()).unwrap();
    logger.close(Status::Completed).unwrap();

    let server = StandIn::start();
    let run = server.sync(dir.path());
    let id = &parse(&read(dir.path(), "wandb.json"))["run_id"];
    let fields =
        ["name", "project", "entity", "displayName", "groupName", "tags"].map(|name| &run.fields[name]);
    assert_eq!(json!(fields), json!([id, "digits", "team", "first", "cnns", ["a", "b"]]));
    let config = run.config();
    values.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&config[name]["value"], value));
    // The keys are the numbers of `MetricRecord`'s fields: 1 is a name, 2 a pattern, and 5 the x axis, from 1.
    let metrics = &config["_wandb"]["value"]["m"];
    assert_eq!(
        json!([metrics[0]["1"], metrics[1]["2"], metrics[1]["5"]]),
        json!(["trainer/global_step", "*", 1])
    );

    assert!(
        run.series("loss")
            == Value::from_iter((1..=3000).map(|step| json!([step, step, f64::from(step) + 0.5])))
    );
    assert_eq!((run.history.len(), &run.exit_codes[..]), (3000, &[json!(0)][..]));
    for last in [run.rows().pop().unwrap(), parse(&run.summary)] {
        let keys = ["nan", "high", "low", "a.b", "'_step", "''_step", "epoch"];
        let expected = json!(["bare NaN", "bare Infinity", "bare -Infinity", 1e-300, 0.5, 1.5, 300]);
        assert_eq!(json!(keys.map(|key| &last[key])), expected);
        for (name, value) in awkward_values() {
            let key = if matches!(name, "" | "'" | "epoch") { format!("'{name}") } else { name.to_owned() };
            assert_eq!(last[&key].as_f64(), Some(value), "{key:?}");
        }
        assert!(last["_runtime"].is_number() && last["_timestamp"].as_f64() > Some(1e9));

        let (note, picture) = (&last["../note"], &last["val/picture"]);
        let page = str::from_utf8(run.media(note)).unwrap();
        assert!(
            note["_type"] == "html-file" && page.ends_with(">\n\né &lt;/pre>&lt;script>&amp;amp;</pre>"),
            "{page}"
        );
        assert_eq!(
            json!([picture["_type"], picture["width"], picture["height"]]),
            json!(["image-file", 2, 1])
        );
        assert_eq!(decode_png(run.media(picture)), "RGB (2, 1) [1, 2, 3, 4, 5, 6]");
    }
}

/// Its last checkpoint is at step 2.
fn killed_at_step_4(dir: &Path) {
    let mut logger = resume(WandbLogger::new().run_name("named once"), dir, 0);
    logger.log_hyperparameters(&hyperparameters(json!({ "lr": 0.5 }))).unwrap();
    log(&mut logger, 1, &[("early", 0.5)]);
    train(&mut logger, 1..=4, 0.25);
    log(&mut logger, 4, &[("forgotten", 0.5)]);
}

fn resume_from_step_2(dir: &Path) {
    let mut logger = resume(WandbLogger::new(), dir, 2);
    logger.log_hyperparameters(&hyperparameters(json!({ "lr": 0.25 }))).unwrap();
    train(&mut logger, 3..=4, 0.5);
    logger.close(Status::Completed).unwrap();
}

#[test]
#[ignore = "needs wandb"]
fn a_killed_resumed_and_tested_run_arrives_as_one_with_each_step_once() {
    let (dir, server) = (tempdir().unwrap(), StandIn::start());
    killed_at_step_4(dir.path());
    fs::File::options().append(true).open(&logs(dir.path())[0]).unwrap().write_all(b"torn").unwrap();
    resume_from_step_2(dir.path());
    let mut logger = open(WandbLogger::new(), dir.path());
    log(&mut logger, 4, &[("test_loss", 0.75)]);
    logger.close(Status::Completed).unwrap();

    let run = server.sync(dir.path());
    assert_eq!(run.series("loss"), json!([[1, 1, 1.25], [2, 2, 2.25], [3, 3, 3.5], [4, 4, 4.5]]));
    assert_eq!(run.series("test_loss"), json!([[5, 4, 0.75]]));
    let summary = parse(&run.summary);
    let scores = ["early", "loss", "test_loss", "forgotten"].map(|key| &summary[key]);
    assert_eq!(json!(scores), json!([0.5, 4.5, 0.75, null]));
    assert_eq!(json!([run.config()["lr"]["value"], run.exit_codes]), json!([0.25, [1, 0, 0]]));
    assert_eq!(run.fields["project"], "uncategorized");
    assert_eq!(run.fields["displayName"], "named once");
    drop((run, server.server.take()));

    drop(server.sync(dir.path()));
    assert!(server.server.take().is_empty(), "a second sync sends nothing");
}

#[test]
#[ignore = "needs wandb"]
fn steps_that_were_synced_before_a_resume_arrive_again_as_later_rows() {
    let (dir, server) = (tempdir().unwrap(), StandIn::start());
    killed_at_step_4(dir.path());
    drop(server.sync(dir.path()));
    resume_from_step_2(dir.path());
    let expected = json!([[1, 1, 1.25], [2, 2, 2.25], [3, 3, 3.25], [4, 4, 4.25], [5, 3, 3.5], [6, 4, 4.5]]);
    assert_eq!(server.sync(dir.path()).series("loss"), expected);
}

#[test]
#[ignore = "needs wandb"]
fn a_sync_during_the_run_does_not_hide_the_rest() {
    let (dir, server) = (tempdir().unwrap(), StandIn::start());
    let mut logger = resume(WandbLogger::new(), dir.path(), 0);
    train(&mut logger, 1..=1, 0.5);
    logger.flush().unwrap();
    drop(server.sync(dir.path()));
    train(&mut logger, 2..=2, 0.5);
    logger.close(Status::Interrupted).unwrap();
    let run = server.sync(dir.path());
    // The first row comes again with the same `_step`.
    assert_eq!(run.series("loss"), json!([[1, 1, 1.5], [1, 1, 1.5], [2, 2, 2.5]]));
    assert_eq!(run.exit_codes, [1, 255]);
    assert_eq!(run.fields["displayName"], dir.path().file_name().unwrap().to_str().unwrap());
}
