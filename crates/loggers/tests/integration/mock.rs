//! An HTTP server on loopback, whose answers a test chooses.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use serde_json::Value;

use crate::harness::listener;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) body: Vec<u8>,
}

impl Request {
    fn read(stream: &TcpStream) -> Self {
        let mut stream = BufReader::new(stream);
        let mut head = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let first = head.next().unwrap();
        let headers: BTreeMap<String, String> = head
            .filter_map(|line| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into())))
            .collect();
        let mut body = Vec::new();
        let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
        stream.take(length).read_to_end(&mut body).unwrap();
        let mut words = first.split(' ').map(str::to_owned);
        Self { method: words.next().unwrap(), path: words.next().unwrap(), headers, body }
    }

    /// `Null` if the body is not JSON.
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.headers.contains_key("authorization")
    }
}

/// A server on loopback that keeps the requests.
pub(crate) struct Mock {
    pub(crate) uri: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub(crate) fn start(answer: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        let ((listener, uri), requests) = (listener(), Arc::new(Mutex::new(Vec::new())));
        let (kept, answer) = (Arc::clone(&requests), Arc::new(answer));
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let (request, answer) = (Request::read(&stream), Arc::clone(&answer));
                kept.lock().unwrap().push(request.clone());
                thread::spawn(move || stream.write_all(answer(&request).as_bytes()));
            }
        });
        Self { uri, requests }
    }

    pub(crate) fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

pub(crate) fn response(status: u16, body: impl fmt::Display) -> String {
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{body}")
}
