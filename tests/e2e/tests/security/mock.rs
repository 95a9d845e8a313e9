//! A web server on loopback that plays an issuer or a collector, with or without TLS.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rustls::pki_types::PrivatePkcs8KeyDer;

#[derive(Default)]
struct State {
    /// By path, the status line's code with any headers, and the body.
    answers: BTreeMap<String, (String, String)>,
    heads: Vec<String>,
}

pub struct Mock {
    pub url: String,
    /// The PEM certificate of the authority that signed its own.
    pub authority: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(scheme: &str) -> Mock {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "a company's authority");
        let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let own = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        let tls = rustls::ServerConfig::builder_with_provider(weirline_wire::crypto_provider());
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = tls.with_single_cert(vec![own.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into());
        let tls = Some(Arc::new(tls.unwrap())).filter(|_| scheme == "https");

        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let (url, shared) = (format!("{scheme}://{}", listener.local_addr().unwrap()), state.clone());
        std::thread::spawn(move || {
            for tcp in listener.incoming().map_while(Result::ok) {
                // A client that does not trust the certificate hangs up.
                let _ = match tls.clone().map(|tls| rustls::ServerConnection::new(tls).unwrap()) {
                    Some(session) => answer(rustls::StreamOwned::new(session, tcp), &shared),
                    None => answer(tcp, &shared),
                };
            }
        });
        Mock { url, authority: authority.pem(), state }
    }

    pub fn set(&self, path: &str, status: impl ToString, body: impl ToString) {
        self.state.lock().unwrap().answers.insert(path.into(), (status.to_string(), body.to_string()));
    }

    /// The heads of the requests for `path` so far.
    pub fn requests(&self, path: &str) -> Vec<String> {
        self.state.lock().unwrap().heads.iter().filter(|head| head.split(' ').nth(1) == Some(path)).cloned().collect()
    }
}

fn answer(stream: impl Read + Write, state: &Mutex<State>) -> io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    let mut state = state.lock().unwrap();
    let found = head.split(' ').nth(1).and_then(|path| state.answers.get(path)).cloned();
    let (status, body) = found.unwrap_or(("404 Not Found".into(), String::new()));
    state.heads.push(head);
    let answer = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    stream.get_mut().write_all(answer.as_bytes())?;
    stream.get_mut().flush()
}
