//! A bare connection to a test's node, for what a well-behaved client hides: timing, framing and streams.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;
use ureq::http::{HeaderMap, HeaderName};
use weirline_e2e::{DEADLINE, Node, Response};

use super::SUBSCRIPTION;

pub struct Raw(BufReader<TcpStream>);

impl Raw {
    pub fn connect(node: &Node) -> Raw {
        let stream = TcpStream::connect(node.http_address()).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        Raw(BufReader::new(stream))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Raw {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// Sends a request's head. `headers` are whole lines.
    pub fn head(&mut self, method: &str, target: &str, headers: &[&str]) -> &mut Raw {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.write(format!("{method} {target} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n"))
    }

    /// Sends a head, and returns once the node asks for the body: from then on the request is in flight.
    pub fn begin(&mut self, target: &str, content_type: &str, length: usize) -> &mut Raw {
        let (content_type, length) = (format!("content-type: {content_type}"), format!("content-length: {length}"));
        assert_eq!(self.head("POST", target, &[&content_type, &length, "expect: 100-continue"]).response().status, 100);
        self
    }

    /// Starts a pull that waits for as long as it may.
    pub fn long_poll(node: &Node) -> Raw {
        let (mut raw, body) = (Raw::connect(node), r#"{"wait_ms": 60000}"#);
        raw.begin(&format!("{SUBSCRIPTION}/pull"), "application/json", body.len()).write(body);
        raw
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.0.read_line(&mut line).unwrap(), 0, "the node closed the connection");
        line.trim_end().to_owned()
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// The next response, without its body.
    pub fn response_head(&mut self) -> Response {
        let status = self.line().split(' ').nth(1).unwrap().parse().unwrap();
        let mut headers = HeaderMap::new();
        while let Some((name, value)) = self.line().split_once(": ") {
            headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        Response { status, headers, body: Vec::new() }
    }

    pub fn response(&mut self) -> Response {
        let head = self.response_head();
        let body = self.bytes(head.header("content-length").map_or(0, |length| length.parse().unwrap()));
        Response { body, ..head }
    }

    #[track_caller]
    pub fn assert_closed(&mut self) {
        assert_eq!(String::from_utf8_lossy(self.0.fill_buf().unwrap()), "");
    }
}

/// A stream of Server-Sent Events.
pub struct Stream {
    raw: Raw,
    text: Vec<u8>,
}

impl Stream {
    pub fn open(node: &Node, subscriber: &str) -> Stream {
        Stream::open_with(node, subscriber, &[])
    }

    pub fn open_with(node: &Node, subscriber: &str, headers: &[&str]) -> Stream {
        Stream::request(node, &format!("subscriber={subscriber}"), headers)
    }

    pub fn with_prefetch(node: &Node, prefetch: u32) -> Stream {
        Stream::request(node, &format!("prefetch={prefetch}"), &[])
    }

    fn request(node: &Node, query: &str, headers: &[&str]) -> Stream {
        Stream::at(node, &format!("{SUBSCRIPTION}/stream?{query}"), headers)
    }

    pub fn at(node: &Node, target: &str, headers: &[&str]) -> Stream {
        let mut raw = Raw::connect(node);
        let response = raw.head("GET", target, headers).response();
        assert_eq!((response.status, response.header("content-type")), (200, Some("text/event-stream")));
        Stream { raw, text: Vec::new() }
    }

    /// The text up to the next blank line; `None` at the stream's proper end.
    pub fn message(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.text.windows(2).position(|pair| pair == b"\n\n") {
                let message = String::from_utf8(self.text.drain(..end + 2).collect()).unwrap();
                return Some(message.trim_end().to_owned());
            }
            let length = usize::from_str_radix(&self.raw.line(), 16).unwrap();
            self.text.extend(&self.raw.bytes(length + 2)[..length]);
            if length == 0 {
                return None;
            }
        }
    }

    /// The next message that is no comment.
    pub fn event(&mut self) -> Option<String> {
        let started = std::time::Instant::now();
        std::iter::from_fn(|| self.message()).find(|message| {
            assert!(started.elapsed() < DEADLINE, "the stream sent only comments");
            !message.starts_with(':')
        })
    }

    pub fn delivery(&mut self) -> Value {
        let message = self.event().unwrap();
        let (id, data) = message.split_once("\ndata: ").unwrap();
        assert!(!data.contains(['\n', '\r']), "{message}");
        let delivery: Value = serde_json::from_str(data).unwrap();
        assert_eq!(id.strip_prefix("id: "), delivery["delivery_id"].as_str());
        delivery
    }
}
