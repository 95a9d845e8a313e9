//! Drives one connection: the handshake, the choice of protocol, and for HTTP/1.1 hyper, the deadlines and the close.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture, join};
use http::header::CONNECTION;
use http_body_util::Either;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use weirline_io::{Sleep, Stranger, Stream, TcpStream, timeout};

use weirline_record::{Address, CoreId};

use crate::answer::Answer;
use crate::application::{Application, Work};
use crate::client::Client;
use crate::fault::{Fault, Kind};
use crate::http2;
use crate::settings::{Settings, duration};
use crate::socket::{self, Activity, Busy, Socket};

/// Room for an event with every attribute that the default limit allows, beside the usual headers.
pub(crate) const HEADERS: usize = 256;
/// The most that hyper reads ahead, or holds of a stream that the client is slow to take.
pub(crate) const BUFFER_BYTES: usize = 256 << 10;
/// How long a refusal waits to hear which protocol it must speak.
const PREFACE_WAIT: Duration = Duration::from_millis(250);

/// What a connection's requests leave behind for its close.
#[derive(Default)]
struct Remains {
    unfinished: Cell<Option<LocalBoxFuture<'static, Answer>>>,
    unread_input: Cell<bool>,
}

enum End {
    Closed(hyper::Result<()>),
    TimedOut,
}

async fn handshake(application: &Application, mut tcp: TcpStream) -> Option<Stream> {
    let accept = async {
        // The length of a Kafka request begins so, and no TLS record does.
        if application.tls.is_some() && tcp.peek().await? == Some(0) {
            tell_of_kafka_port(application, tcp.peer_addr()?);
        }
        Stream::accept(tcp, application.tls.clone()).await
    };
    application
        .shutdown
        .until(timeout(duration(application.settings.header_timeout_ms), accept))
        .await??
        .inspect_err(|error| tracing::debug!(%error, "TLS handshake failed"))
        .ok()
}

/// Tells a client that there are too many connections.
pub(crate) async fn refuse(application: &Application, tcp: TcpStream) {
    let Some(stream) = handshake(application, tcp).await else { return };
    let (settings, mut socket) = (&application.settings, Socket::new(stream, Activity::new()));
    let detail = format!("the limit of {} connections is reached (http.connections)", settings.connections);
    let fault = || Fault::new(Kind::TooManyConnections, &detail);
    match timeout(PREFACE_WAIT, poll_fn(|context| socket.poll_is_http2(context))).await {
        Some(true) => Box::pin(http2::refuse(settings, socket.stream, fault)).await,
        _ => socket::close(socket.stream, &fault().into_last_words(), true).await,
    }
}

pub(crate) async fn serve(
    application: &Rc<Application>,
    tcp: TcpStream,
    address: SocketAddr,
    stranger: Option<Stranger>,
) {
    let Some(stream) = handshake(application, tcp).await else { return };
    let (settings, client) = (&application.settings, Client::new(&stream, address, stranger));
    let (activity, mut alarm) = (Activity::new(), Alarm::default());
    let mut socket = Socket::new(stream, activity.clone());
    let opening = poll_fn(|context| match socket.poll_is_http2(context) {
        // What ends this wait then ends the connection, as one of HTTP/1.1.
        Poll::Pending => alarm.poll(context, activity.deadline(settings)).map(|()| false),
        known => known,
    });
    if application.shutdown.until(opening).await == Some(true) {
        // Boxed, so that connections of HTTP/1.1 do not hold its size.
        return Box::pin(http2::serve(application, socket.stream, &client)).await;
    }

    if socket.speaks_kafka() {
        return tell_of_kafka_port(application, address);
    }

    let remains = Rc::new(Remains::default());
    let service = service_fn(|request: http::Request<_>| {
        let (head, body) = request.into_parts();
        let Work { answer, must_finish } = application.begin(&client, head, Either::Left(body));
        Exchange { answer: Some(answer), must_finish, busy: Some(activity.begin_request()), remains: remains.clone() }
    });
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_headers(HEADERS)
        .max_header_size(settings.header_bytes)
        .max_buf_size(BUFFER_BYTES.max(settings.header_bytes))
        .serve_connection(socket, service);

    let mut stopping = Some(application.shutdown.wait());
    let end = poll_fn(|context| {
        if stopping.take_if(|stopping| stopping.poll_unpin(context).is_ready()).is_some() {
            Pin::new(&mut connection).graceful_shutdown();
        }
        match connection.poll_without_shutdown(context) {
            Poll::Ready(result) => Poll::Ready(End::Closed(result)),
            Poll::Pending => alarm.poll(context, activity.deadline(settings)).map(|()| End::TimedOut),
        }
    })
    .await;

    let fault = last_fault(end, &activity, settings);
    let linger = fault.is_some() || remains.unread_input.get();
    let stream = connection.into_parts().io.stream;
    let last_words = fault.map(Fault::into_last_words).unwrap_or_default();
    join(socket::close(stream, &last_words, linger), OptionFuture::from(remains.unfinished.take())).await;
}

/// A Kafka client would read any answer as the start of a huge frame, so only the log can say what is wrong.
fn tell_of_kafka_port(application: &Application, client: SocketAddr) {
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });
    // It comes again at once.
    if LAST.get().is_some_and(|last| last.elapsed() < Duration::from_secs(1)) {
        return;
    }
    LAST.set(Some(Instant::now()));
    let directory = application.broker.directory();
    match directory.kafka_listener(Address { core: CoreId(0), ..directory.own_address() }) {
        Some(right) => {
            tracing::warn!(%client, "a Kafka client came to the HTTP port; set its bootstrap.servers to {right}")
        }
        None => {
            tracing::warn!(%client, "a Kafka client came to the HTTP port; start the node with --kafka 127.0.0.1:9092, and send it there")
        }
    }
}

/// The refusal that is owed for a request that never reached the application.
fn last_fault(end: End, activity: &Activity, settings: &Settings) -> Option<Fault> {
    match end {
        End::TimedOut if activity.is_reading_head() => {
            let detail = format!("the headers took over {} ms (http.header_timeout_ms)", settings.header_timeout_ms);
            Some(Fault::new(Kind::RequestTimeout, detail))
        }
        End::Closed(Err(error)) if activity.was_refused_by_parser() && error.is_parse_too_large() => {
            Some(headers_too_large(settings))
        }
        End::Closed(Err(error)) if activity.was_refused_by_parser() => {
            Some(Fault::new(Kind::MalformedRequest, format!("not an HTTP/1.1 request: {error}")))
        }
        End::Closed(_) | End::TimedOut => None,
    }
}

pub(crate) fn headers_too_large(settings: &Settings) -> Fault {
    let bytes = settings.header_bytes;
    let detail =
        format!("the request line and headers are over {bytes} bytes (http.header_bytes), or over {HEADERS} headers");
    Fault::new(Kind::HeadersTooLarge, detail)
}

/// One timer for a deadline that moves with every request. It is set anew only if it would ring too late.
#[derive(Default)]
pub(crate) struct Alarm(Option<(Instant, Sleep)>);

impl Alarm {
    pub(crate) fn poll(&mut self, context: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        let Some(deadline) = deadline else { return Poll::Pending };
        loop {
            self.0.take_if(|(set, _)| *set > deadline);
            let (set, sleep) = self.0.get_or_insert_with(|| (deadline, Sleep::until(deadline)));
            ready!(sleep.poll_unpin(context));
            if *set == deadline {
                return Poll::Ready(());
            }
            self.0 = None;
        }
    }
}

/// One request's work, as hyper polls it. hyper drops it when the client leaves.
struct Exchange {
    answer: Option<LocalBoxFuture<'static, Answer>>,
    must_finish: bool,
    busy: Option<Busy>,
    remains: Rc<Remains>,
}

impl Future for Exchange {
    type Output = Result<Answer, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut answer = ready!(self.answer.as_mut().expect("polled after its end").poll_unpin(context));
        self.answer = None;
        self.remains.unread_input.set(answer.headers().contains_key(CONNECTION));
        answer.body_mut().busy = self.busy.take();
        Poll::Ready(Ok(answer))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if self.must_finish && self.answer.is_some() {
            self.remains.unfinished.set(self.answer.take());
        }
    }
}
