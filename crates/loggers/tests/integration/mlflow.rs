use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use fulmen_core::Error;
use fulmen_core::logger::{Image, Logger, Status};
use fulmen_loggers::MlflowLogger;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::harness::{self, Server, at, awkward_values, hyperparameters, listener, log, read, resume, train};

fn patient(uri: &str) -> MlflowLogger {
    MlflowLogger::new(uri).unwrap().close_timeout(Duration::from_secs(300))
}

pub(crate) fn server_command(store: &TempDir) -> Command {
    let mut command = Command::new("python3");
    command.args(["-m", "mlflow", "server", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]);
    command.env("MLFLOW_DISABLE_TELEMETRY", "true").env("DO_NOT_TRACK", "true");
    command.env("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false").current_dir(store);
    command
}

/// Answers with each of `failures` and then as MLflow would, until the run ends. Returns the bodies taken.
fn serve(listener: TcpListener, failures: &[u16]) -> Vec<String> {
    let (mut failures, mut taken) = (failures.iter(), Vec::<String>::new());
    while !taken.last().is_some_and(|body| body.contains("end_time")) {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let head = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).unwrap();
        let status = failures.next().copied().unwrap_or(200);
        if status == 200 {
            taken.push(String::from_utf8(body).unwrap());
        }
        let answer = json!({ "run": { "info": { "run_id": "1" } } });
        write!(stream.get_mut(), "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{answer}").unwrap();
    }
    taken
}

#[test]
fn requests_keep_to_the_limits_and_outlast_an_outage() {
    let (dir, (listener, uri)) = (tempdir().unwrap(), listener());
    let server = thread::spawn(|| serve(listener, &[503, 200, 429, 200, 502]));
    let mut logger = resume(patient(&uri), dir.path(), 0);
    let params = (0..250).map(|index| (format!("p{index}"), json!("\u{1}".repeat(index * 50)))).collect();
    logger.log_hyperparameters(&params).unwrap();
    train(&mut logger, 1..=2500, 0.0);
    logger.close(Status::Completed).unwrap();

    let (mut steps, mut params) = (Vec::new(), 0);
    for body in server.join().unwrap() {
        let request: Value = serde_json::from_str(&body).unwrap();
        let list = |name: &str| request[name].as_array().cloned().unwrap_or_default();
        assert!(body.len() <= 1_000_000 && list("metrics").len() <= 1000 && list("params").len() <= 100);
        assert!(list("params").iter().all(|param| param["value"].as_str().unwrap().len() <= 6000));
        params += list("params").len();
        steps.extend(list("metrics").iter().map(|metric| metric["step"].as_u64().unwrap()));
    }
    assert_eq!((steps, params), ((1..=2500).collect(), 250));
}

#[test]
fn a_server_that_never_answers_neither_stops_nor_fails_the_run() {
    let (dir, (_silent, uri)) = (tempdir().unwrap(), listener());
    let mut logger = resume(patient(&uri).close_timeout(Duration::from_millis(50)), dir.path(), 0);
    train(&mut logger, 1..=10_000, 0.0);
    logger.flush().unwrap();
    logger.close(Status::Completed).unwrap();
    assert!(!dir.path().join("mlflow.json").exists());
}

#[test]
fn a_refused_batch_costs_only_itself() {
    let (dir, (listener, uri)) = (tempdir().unwrap(), listener());
    let server = thread::spawn(|| serve(listener, &[200, 500, 400]));
    let mut logger = resume(patient(&uri).tag("refused", "yes"), dir.path(), 0);
    train(&mut logger, 1..=1, 0.5);
    logger.close(Status::Failed).unwrap();
    let taken = server.join().unwrap().concat();
    assert!(!taken.contains("refused") && taken.contains("1.5") && taken.contains("FAILED"), "{taken}");
}

#[test]
fn a_late_answer_writes_nothing_into_a_folder_that_has_taken_the_path() {
    let (root, (listener, uri)) = (tempdir().unwrap(), listener());
    let dir = root.path().join("run");
    fs::create_dir(&dir).unwrap();
    let mut logger = resume(patient(&uri), &dir, 0);
    fs::remove_dir(&dir).unwrap();
    fs::create_dir(&dir).unwrap();
    let server = thread::spawn(|| serve(listener, &[]));
    logger.close(Status::Failed).unwrap();
    server.join().unwrap();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn an_address_that_is_not_a_servers_is_refused() {
    for uri in ["", "localhost:5000", "./mlruns", "sqlite:///mlflow.db", "http://", "http://localhost/#/runs"]
    {
        let error = MlflowLogger::new(uri).unwrap_err();
        assert!(matches!(&error, Error::Config(text) if text.contains("http://HOST:PORT")), "{error}");
    }
    let error = MlflowLogger::new("http://me:secret@localhost").unwrap_err().to_string();
    assert!(error.contains("MLFLOW_TRACKING_PASSWORD") && !error.contains("secret"), "{error}");
}

#[test]
#[ignore = "needs mlflow"]
fn a_resume_continues_its_run_with_mlflow() {
    let (store, dir) = (tempdir().unwrap(), tempdir().unwrap());
    let server = Server::start(&mut server_command(&store), "/health");
    let new_logger = || patient(&server.uri).experiment("digits & más").run_name("first").tag("team", "a");
    let run_id =
        || serde_json::from_str::<Value>(&read(dir.path(), "mlflow.json")).unwrap()["run_id"].clone();
    let get =
        |route: &str| server.json(&format!("/api/2.0/mlflow/{route}run_id={}", run_id().as_str().unwrap()));

    let mut logger = resume(new_logger(), dir.path(), 0);
    let mut params = hyperparameters(json!({ "epochs": 1, "long": "é".repeat(7000), "empty": "" }));
    params.extend((0..150).map(|index| (format!("p{index}"), json!(index))));
    logger.log_hyperparameters(&params).unwrap();
    train(&mut logger, 1..=1200, 0.0);
    log(&mut logger, 1200, &awkward_values());
    log(&mut logger, 1200, &[("nan", f64::NAN), ("high", f64::INFINITY), (&"é".repeat(300), 1.0)]);
    logger.log_text(at(7), "note", "héllo").unwrap();
    logger.log_text(at(7), "../a b?", "odd").unwrap();
    logger.log_image(at(7), "picture", &Image::new(1, 2, 1, vec![0, 255]).unwrap()).unwrap();
    logger.close(Status::Interrupted).unwrap();
    let first = run_id();
    assert_eq!(get("runs/get?")["run"]["info"]["status"], "KILLED");

    let mut logger = resume(new_logger(), dir.path(), 1200);
    params.insert("epochs".into(), json!(2));
    logger.log_hyperparameters(&params).unwrap();
    train(&mut logger, 1201..=1210, 0.0);
    logger.close(Status::Completed).unwrap();

    let run = get("runs/get?")["run"].clone();
    let info = ["run_id", "run_name", "status"].map(|field| run["info"][field].clone());
    assert_eq!(info, [first.clone(), json!("first"), json!("FINISHED")]);
    let map = |kind: &str| -> serde_json::Map<_, _> {
        let entries = run["data"][kind].as_array().unwrap().iter();
        entries.map(|entry| (entry["key"].as_str().unwrap().to_owned(), entry["value"].clone())).collect()
    };
    let (params, tags, metrics) = (map("params"), map("tags"), map("metrics"));
    assert_eq!((params.len(), &params["epochs"]), (153, &json!("1")));
    assert_eq!(
        ["team", "fulmen.changed.epochs", "fulmen.resumed_from_step"].map(|key| &tags[key]),
        ["a", "2", "1200"]
    );
    assert_eq!((metrics.len(), &metrics["nan"]), (awkward_values().len() + 4, &json!("NaN")));
    assert!(metrics.contains_key("损失"));
    let history = get("metrics/get-history?metric_key=loss&max_results=2000&");
    let mut steps: Vec<_> =
        history["metrics"].as_array().unwrap().iter().map(|m| m["step"].as_u64()).collect();
    steps.sort();
    assert_eq!(steps, (1..=1210).map(Some).collect::<Vec<_>>());

    let artifact =
        |path| server.bytes(&format!("/get-artifact?run_id={}&path={path}", first.as_str().unwrap()));
    assert_eq!(artifact("text/note/step-000000007.txt").unwrap(), "héllo".as_bytes());
    assert_eq!(get("artifacts/list?path=text&")["files"].as_array().unwrap().len(), 2);
    let picture = artifact("images/picture/step-000000007.png").unwrap();
    assert_eq!(harness::decode_png(&picture), "L (1, 2) [0, 255]");

    ureq::post(format!("{}/api/2.0/mlflow/runs/delete", server.uri))
        .send_json(json!({ "run_id": first }))
        .unwrap();
    resume(new_logger(), dir.path(), 1210).close(Status::Completed).unwrap();
    assert_ne!(run_id(), first, "a deleted run gives way to a new one");
    assert_eq!(get("runs/get?")["run"]["info"]["experiment_id"], run["info"]["experiment_id"]);
}
