//! MLflow's environment variables and redirects. Each test runs itself as the job, to give it variables.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use fulmen_core::logger::{Logger, Status};
use fulmen_loggers::MlflowLogger;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{Server, at, read, resume, train};
use crate::job;
use crate::mock::{Mock, Request, response};

const TOKEN: (&str, &str) = ("MLFLOW_TRACKING_TOKEN", "secret");

/// Logs a run into each of `dirs`, in a process with `variables`. Returns its warnings.
fn job(uri: &str, variables: &[(&str, &str)], dirs: &[&Path]) -> String {
    job::run(&[], &[&[("MLFLOW_TRACKING_URI", uri)], variables].concat(), dirs)
}

fn one_run(uri: &str, variables: &[(&str, &str)]) -> String {
    job(uri, variables, &[tempdir().unwrap().path()])
}

/// Plays the job, if this process is one.
fn is_job() -> bool {
    let Some(dirs) = job::dirs() else { return false };
    for dir in dirs {
        let logger = MlflowLogger::from_env().unwrap().close_timeout(Duration::from_secs(60));
        let mut logger = resume(logger, &dir, 0);
        train(&mut logger, 1..=1, 0.5);
        logger.log_text(at(1), "note", "hello").unwrap();
        logger.close(Status::Completed).unwrap();
    }
    true
}

fn redirect(status: u16, location: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\nlocation: {location}\r\n\r\n")
}

/// Has the runs `given` and `deleted`, and calls each run that it creates `new`.
fn as_mlflow(request: &Request) -> String {
    let run = |id: &str| {
        let stage = if id == "deleted" { id } else { "active" };
        let info = json!({ "run_id": id, "lifecycle_stage": stage, "artifact_uri": "mlflow-artifacts:/a" });
        response(200, json!({ "run": { "info": info } }))
    };
    let Some((_, escaped)) = request.path.split_once("run_id=") else { return run("new") };
    let letter = |hex| char::from(u8::from_str_radix(hex, 16).unwrap());
    match escaped.split('%').skip(1).map(letter).collect::<String>().as_str() {
        id @ ("given" | "deleted" | "new") => run(id),
        _ => response(404, json!({ "error_code": "RESOURCE_DOES_NOT_EXIST" })),
    }
}

/// The run that got the loss, for each time that it was sent.
fn runs_with_the_loss(requests: &[Request]) -> Vec<String> {
    let bodies = requests.iter().map(Request::json);
    let with_loss = bodies.filter(|body| body["metrics"][0]["value"] == 1.5);
    with_loss.map(|body| body["run_id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_run_in_the_environment_goes_to_the_first_folder_and_its_resumes() {
    if is_job() {
        return;
    }
    let (server, first, second) = (Mock::start(as_mlflow), tempdir().unwrap(), tempdir().unwrap());
    let (first, second, given) = (first.path(), second.path(), [("MLFLOW_RUN_ID", "given")]);
    assert_eq!(job(&server.uri, &given, &[first, second, first]), "");
    assert_eq!(runs_with_the_loss(&server.take()), ["given", "new", "given"]);
    job(&server.uri, &[], &[first]);
    assert_eq!(runs_with_the_loss(&server.take()), ["given"]);

    let warnings = job(&server.uri, &given, &[second]);
    assert_eq!(runs_with_the_loss(&server.take()), ["given"]);
    assert!(warnings.contains("MLFLOW_RUN_ID") && warnings.contains("\"new\""), "{warnings}");
}

#[test]
fn a_run_in_the_environment_that_is_gone_gives_way_with_a_warning() {
    if is_job() {
        return;
    }
    let server = Mock::start(as_mlflow);
    for id in ["unknown", "deleted"] {
        let warnings = one_run(&server.uri, &[("MLFLOW_RUN_ID", id)]);
        assert!(warnings.contains("MLFLOW_RUN_ID") && warnings.contains(id), "{warnings}");
        assert_eq!(runs_with_the_loss(&server.take()), ["new"]);
    }
}

#[test]
fn a_file_of_the_users_with_the_pointers_name_is_kept_and_the_run_still_resumes() {
    if is_job() {
        return;
    }
    const SETTINGS: &str = r#"{"experiment": "mine"}"#;
    let (server, dir) = (Mock::start(as_mlflow), tempdir().unwrap());
    fs::write(dir.path().join("mlflow.json"), SETTINGS).unwrap();
    let warnings = job(&server.uri, &[], &[dir.path(), dir.path()]);
    assert_eq!(read(dir.path(), "mlflow.json"), SETTINGS);
    assert!(warnings.contains("mlflow.1.json"), "{warnings}");
    assert_eq!(server.take().iter().filter(|request| request.path.ends_with("runs/create")).count(), 1);
}

#[test]
fn a_redirect_to_another_server_carries_the_run_and_no_credentials() {
    if is_job() {
        return;
    }
    for status in [301, 302, 307, 308] {
        let other = Mock::start(as_mlflow);
        let target = other.uri.clone();
        let server = Mock::start(move |request| redirect(status, &format!("{target}{}", request.path)));
        assert_eq!(one_run(&server.uri, &[TOKEN]), "");
        let (asked, taken) = (server.take(), other.take());
        assert_eq!(runs_with_the_loss(&taken), ["new"]);
        assert!(taken.iter().any(|request| request.method == "PUT" && request.body == b"hello"));
        assert!(asked.iter().all(Request::has_credentials) && !taken.iter().any(Request::has_credentials));
    }
}

#[test]
fn a_redirect_within_the_server_keeps_the_credentials() {
    if is_job() {
        return;
    }
    let server = Mock::start(|request| match request.path.strip_prefix("/old/") {
        Some(rest) => redirect(308, &format!("/new/{rest}")),
        None => as_mlflow(request),
    });
    assert_eq!(one_run(&format!("{}/old", server.uri), &[TOKEN]), "");
    let mut taken = server.take();
    taken.retain(|request| request.path.starts_with("/new/api/2.0/"));
    assert_eq!(runs_with_the_loss(&taken), ["new"]);
    assert!(taken.iter().all(|request| request.headers["authorization"] == "Bearer secret"));
}

#[test]
fn another_server_cannot_send_the_credentials_back_to_a_path_of_its_choice() {
    if is_job() {
        return;
    }
    let other = Mock::start(|request| redirect(307, &format!("http:/{}/chosen", request.path)));
    let target = other.uri.clone();
    let server = Mock::start(move |request| match request.path.as_str() {
        "/chosen" => response(401, ""),
        _ => redirect(307, &format!("{target}/{}", request.headers["host"])),
    });
    let warnings = one_run(&server.uri, &[TOKEN]);
    assert_eq!(server.take().iter().map(Request::has_credentials).collect::<Vec<_>>(), [true, false]);
    assert!(warnings.contains("401") && warnings.contains("without credentials"), "{warnings}");
}

/// Two TLS servers, of which the first redirects to the second. It prints the first one's address, and then
/// whether each saw a client's certificate. MLflow brings `cryptography`.
const TLS_SERVERS: &str = r#"
import datetime, socket, ssl, sys
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization as s
from cryptography.hazmat.primitives.asymmetric import ec

key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
validity = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity).sign(key, hashes.SHA256())
with open(sys.argv[1], "wb") as pem:
    pem.write(certificate.public_bytes(s.Encoding.PEM))
    pem.write(key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()))
context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=sys.argv[1])
context.load_cert_chain(sys.argv[1])
context.verify_mode, context.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_DEFAULT
socket.setdefaulttimeout(60)
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
first, second = (f"https://127.0.0.1:{server.getsockname()[1]}" for server in servers)
print(first, flush=True)
for server, answer in zip(servers, [f"307 -\r\nlocation: {second}", "401 -"]):
    with context.wrap_socket(server.accept()[0], server_side=True) as client:
        client.recv(65536)
        print(bool(client.getpeercert()), flush=True)
        client.sendall(f"HTTP/1.1 {answer}\r\ncontent-length: 0\r\n\r\n".encode())
"#;

#[test]
#[ignore = "needs mlflow"]
fn another_server_is_not_shown_the_clients_certificate_with_mlflow() {
    if is_job() {
        return;
    }
    let pem = tempfile::NamedTempFile::new().unwrap();
    let pem = pem.path().to_str().unwrap();
    let mut servers =
        Command::new("python3").args(["-c", TLS_SERVERS, pem]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(servers.stdout.take().unwrap()).lines().map(Result::unwrap);
    let variables = [
        ("MLFLOW_TRACKING_CLIENT_CERT_PATH", pem),
        ("MLFLOW_TRACKING_INSECURE_TLS", "true"),
        // The first request then has no body for the servers to read.
        ("MLFLOW_EXPERIMENT_NAME", "any"),
    ];
    let warnings = one_run(&lines.next().unwrap(), &variables);
    assert_eq!(lines.collect::<Vec<_>>(), ["True", "False"], "{warnings}");
    servers.wait().unwrap();
}

#[test]
fn a_redirect_that_is_not_followed_is_explained() {
    if is_job() {
        return;
    }
    for (status, location, is_allowed, requests, cause) in [
        (307, "/again", "true", 31, "more than 30 redirects"),
        (307, "/again", "False", 1, "MLFLOW_ALLOW_HTTP_REDIRECTS"),
        (303, "/login?key=secret", "1", 1, "/login"),
        (302, "file:///login", "1", 1, "not an http"),
    ] {
        let server = Mock::start(move |_| redirect(status, location));
        let warnings = one_run(&server.uri, &[("MLFLOW_ALLOW_HTTP_REDIRECTS", is_allowed)]);
        assert!(warnings.contains(cause) && !warnings.contains("secret"), "{warnings}");
        assert_eq!(server.take().len(), requests);
    }
}

#[test]
fn a_login_page_does_not_pass_for_a_delivery() {
    if is_job() {
        return;
    }
    let server = Mock::start(|request| {
        if request.path.ends_with("log-batch") { response(200, "<html>Sign in") } else { as_mlflow(request) }
    });
    let warnings = one_run(&server.uri, &[]);
    assert!(warnings.contains("refused metrics: the answer is not MLflow's"), "{warnings}");
}

#[test]
fn a_server_that_takes_no_artifacts_still_gets_the_rest() {
    if is_job() {
        return;
    }
    let server = Mock::start(|request| match request.method.as_str() {
        "PUT" => response(503, "It runs with `--no-serve-artifacts`"),
        _ => as_mlflow(request),
    });
    let warnings = one_run(&server.uri, &[]);
    assert!(server.take().last().unwrap().json()["status"] == "FINISHED", "{warnings}");
    assert!(warnings.contains("refused text") && warnings.contains("--no-serve-artifacts"), "{warnings}");
}

#[test]
fn a_request_is_repeated_after_the_timeout_in_the_environment() {
    if is_job() {
        return;
    }
    let is_first = Mutex::new(true);
    let server = Mock::start(move |request| {
        let hangs = std::mem::take(&mut *is_first.lock().unwrap());
        if hangs {
            thread::sleep(Duration::MAX);
        }
        as_mlflow(request)
    });
    one_run(&server.uri, &[("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")]);
    assert!(runs_with_the_loss(&server.take()).contains(&"new".to_owned()));
}

#[test]
fn a_variable_that_cannot_be_obeyed_is_named() {
    if is_job() {
        return;
    }
    let server = Mock::start(as_mlflow);
    let variables = [
        ("MLFLOW_TRACKING_AUTH", "kubernetes"),
        ("MLFLOW_TRACKING_AWS_SIGV4", "True"),
        ("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "1"),
        ("MLFLOW_ACTIVE_MODEL_ID", "m-1"),
        ("MLFLOW_TRACKING_USERNAME", "me"),
        ("MLFLOW_RUN_CONTEXT", "team=a"),
        ("MLFLOW_HTTP_REQUEST_TIMEOUT", "soon"),
    ];
    let warnings = one_run(&server.uri, &variables);
    assert!(variables.iter().all(|(name, _)| warnings.contains(name)), "{warnings}");
    assert_eq!(runs_with_the_loss(&server.take()), ["new"]);
    assert_eq!(one_run(&server.uri, &[("MLFLOW_TRACKING_AWS_SIGV4", "false")]), "");
}

#[test]
fn every_request_names_the_workspace() {
    if is_job() {
        return;
    }
    let server = Mock::start(as_mlflow);
    one_run(&server.uri, &[("MLFLOW_WORKSPACE", " team-a\n"), ("MLFLOW_EXPERIMENT_ID", "7")]);
    let names: Vec<_> = server.take().iter().map(|r| r.headers.get("x-mlflow-workspace").cloned()).collect();
    assert_eq!(names, vec![Some("team-a".to_owned()); 4]);
}

#[test]
#[ignore = "needs mlflow"]
fn runs_go_to_the_workspace_and_the_run_in_the_environment_with_mlflow() {
    if is_job() {
        return;
    }
    let (store, first, second) = (tempdir().unwrap(), tempdir().unwrap(), tempdir().unwrap());
    let server = Server::start(crate::mlflow::server_command(&store).arg("--enable-workspaces"), "/health");
    let url = |path: &str| format!("{}{path}", server.uri);
    ureq::post(url("/api/3.0/mlflow/workspaces")).send_json(json!({ "name": "team-a" })).unwrap();
    let get = |path: String| {
        let answer = ureq::get(url(&path)).header("X-MLFLOW-WORKSPACE", "team-a").call();
        answer.unwrap().body_mut().read_to_string().unwrap()
    };
    let workspace = ("MLFLOW_WORKSPACE", "team-a");

    let context = ("MLFLOW_RUN_CONTEXT", r#"{"pipeline": "nightly"}"#);
    assert_eq!(job(&server.uri, &[workspace, context], &[first.path()]), "");
    let pointer = read(first.path(), "mlflow.json");
    let id = serde_json::from_str::<Value>(&pointer).unwrap()["run_id"].as_str().unwrap().to_owned();
    let run: Value = serde_json::from_str(&get(format!("/api/2.0/mlflow/runs/get?run_id={id}"))).unwrap();
    let (tags, metrics) = (run["run"]["data"]["tags"].as_array().unwrap(), &run["run"]["data"]["metrics"]);
    assert!(tags.contains(&json!({ "key": "pipeline", "value": "nightly" })), "{run}");
    assert_eq!(metrics[0]["value"], 1.5);
    assert_eq!(get(format!("/get-artifact?run_id={id}&path=text/note/step-000000001.txt")), "hello");

    assert_eq!(job(&server.uri, &[workspace, ("MLFLOW_RUN_ID", &id)], &[second.path()]), "");
    assert_eq!(read(second.path(), "mlflow.json"), pointer);
    let warnings = job(&server.uri, &[workspace, ("MLFLOW_RUN_ID", "no such/run")], &[second.path()]);
    assert!(warnings.contains("MLFLOW_RUN_ID") && warnings.lines().count() == 1, "{warnings}");
    assert_eq!(read(second.path(), "mlflow.json"), pointer);
}
