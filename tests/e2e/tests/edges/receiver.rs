//! A webhook's receiver on loopback, which records each request and answers as its test says.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use weirline_e2e::wait_for;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub at: Instant,
}

impl Request {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub enum Reply {
    /// The response's text.
    With(String),
    /// None, for as long as the connection stays open.
    Silence,
    HangUp,
}

pub fn status(status: u16) -> Reply {
    answer(status, "", "")
}

/// Each of `headers` ends with a line break.
pub fn answer(status: u16, headers: &str, body: &str) -> Reply {
    Reply::With(format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()))
}

struct State {
    reply: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    requests: Mutex<Vec<Request>>,
    connections: AtomicUsize,
    stopped: AtomicBool,
}

pub struct Receiver {
    pub address: SocketAddr,
    state: Arc<State>,
}

impl Receiver {
    pub fn start(reply: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Receiver {
        Receiver::with_tls(None, reply)
    }

    pub fn with_tls(
        tls: Option<Arc<rustls::ServerConfig>>,
        reply: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Receiver {
        Receiver::listen(TcpListener::bind("127.0.0.1:0").unwrap(), tls, reply)
    }

    pub fn at(address: SocketAddr, reply: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Receiver {
        Receiver::listen(TcpListener::bind(address).unwrap(), None, reply)
    }

    fn listen(
        listener: TcpListener,
        tls: Option<Arc<rustls::ServerConfig>>,
        reply: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Receiver {
        let (requests, connections, stopped) = Default::default();
        let state = Arc::new(State { reply: Box::new(reply), requests, connections, stopped });
        let receiver = Receiver { address: listener.local_addr().unwrap(), state: state.clone() };
        std::thread::spawn(move || {
            for tcp in listener.incoming().flatten().take_while(|_| !state.stopped.load(SeqCst)) {
                state.connections.fetch_add(1, SeqCst);
                let (state, tls) = (state.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(tls) => state.serve(rustls::StreamOwned::new(rustls::ServerConnection::new(tls).ok()?, tcp)),
                    None => state.serve(tcp),
                });
            }
        });
        receiver
    }

    pub fn url(&self) -> String {
        format!("http://{}/in", self.address)
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }

    /// Waits for at least `count` requests, and gives all so far.
    #[track_caller]
    pub fn wait_for(&self, count: usize) -> Vec<Request> {
        wait_for(&format!("{count} requests"), || Some(self.requests()).filter(|requests| requests.len() >= count))
    }

    /// The value of a header in each request so far.
    pub fn seen(&self, header: &str) -> Vec<String> {
        self.requests().iter().map(|request| request.header(header).to_owned()).collect()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

impl State {
    fn serve(&self, stream: impl Read + Write) -> Option<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let request = read_request(&mut stream)?;
            self.requests.lock().unwrap().push(request.clone());
            match (self.reply)(&request) {
                Reply::With(text) => stream.get_mut().write_all(text.as_bytes()).ok()?,
                Reply::Silence => {}
                Reply::HangUp => return None,
            }
        }
    }
}

fn read_request(stream: &mut impl BufRead) -> Option<Request> {
    let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_owned(), value.to_owned()));
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).ok()?;
    let body = String::from_utf8(body).unwrap();
    Some(Request { method: words.next()?, target: words.next()?, headers, body, at: Instant::now() })
}
