//! One request and its answer on a stream of HTTP/2.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::{Either, select};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, DATE, EXPECT, HOST};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use weirline_io::timeout;

use super::places::{Place, Usher};
use crate::answer::{Answer, Body};
use crate::application::Work;
use crate::connection::{HEADERS, headers_too_large};
use crate::fault::Fault;
use crate::settings::{Settings, duration};
use crate::socket::LINGER;

type Respond = Rc<RefCell<SendResponse<Bytes>>>;

/// A request's body. The client may send more only as it is read.
pub(crate) struct Incoming {
    stream: Rc<RefCell<RecvStream>>,
    /// h2 holds the client to it.
    declared: Option<u64>,
    /// Set while a client that expects `100 Continue` has not been sent it.
    waiting: Option<Respond>,
}

impl hyper::body::Body for Incoming {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if let Some(respond) = self.waiting.take() {
            let mut go_on = Response::new(());
            *go_on.status_mut() = StatusCode::CONTINUE;
            respond.borrow_mut().send_informational(go_on)?;
        }
        poll_chunk(&mut self.stream.borrow_mut(), context).map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        self.stream.borrow().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.declared.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

fn poll_chunk(stream: &mut RecvStream, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, h2::Error>>> {
    let Some(chunk) = ready!(stream.poll_data(context)?) else { return Poll::Ready(None) };
    stream.flow_control().release_capacity(chunk.len())?;
    Poll::Ready(Some(Ok(chunk)))
}

/// Holds the headers to the limits that they would have in HTTP/1.1.
pub(super) fn check_head(request: &Request<RecvStream>, settings: &Settings) -> Result<(), Fault> {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    if request.headers().len() > HEADERS || target + headers.sum::<usize>() > settings.header_bytes {
        return Err(headers_too_large(settings));
    }
    Ok(())
}

/// Answers without holding anything. A problem is short, so h2 may keep it until the client takes it.
pub(super) fn refuse(request: &Request<RecvStream>, mut respond: SendResponse<Bytes>, fault: Fault) {
    if let Some((mut stream, body)) = send_head(&mut respond, fault.into_answer(), request.method()) {
        // It fails only if the client has left.
        let _ = stream.send_data(body.into_whole().unwrap_or_default(), true);
    }
}

/// `place` is `None` for the request that takes the connection's own.
pub(super) fn begin(
    usher: Rc<Usher>,
    place: Option<Place>,
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
) -> impl Future<Output = ()> + use<> {
    let ((mut head, stream), respond) = (request.into_parts(), Rc::new(RefCell::new(respond)));
    // The origin check and the agents' cards read the host from this header.
    if let Some(host) = head.uri.authority().and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
        head.headers.insert(HOST, host);
    }
    let declared = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let expects = head.headers.get(EXPECT).is_some_and(|what| what.as_bytes().eq_ignore_ascii_case(b"100-continue"));
    let stream = Rc::new(RefCell::new(stream));
    let body = Incoming { stream: stream.clone(), declared, waiting: expects.then(|| respond.clone()) };
    let (method, patience) = (head.method.clone(), duration(usher.application.settings.idle_timeout_ms));
    async move {
        let place = match place {
            Some(place) => usher.settle(place, &head).await.map(Some),
            None => Ok(None),
        };
        let (Work { answer, must_finish }, _place) = match place {
            Ok(place) => (usher.application.begin(&usher.client, head, http_body_util::Either::Right(body)), place),
            Err(refusal) => (Work { answer: Box::pin(std::future::ready(*refusal)), must_finish: false }, None),
        };
        let left = poll_fn(|context| respond.borrow_mut().poll_reset(context));
        let answer = match select(left, answer).await {
            Either::Left((_, unfinished)) if must_finish => return drop(unfinished.await),
            Either::Left(_) => return,
            Either::Right((answer, _)) => answer,
        };
        let sending = send_head(&mut respond.borrow_mut(), answer, &method);
        if let Some((sent, body)) = sending
            && send_body(sent, body, patience).await.is_none()
        {
            return;
        }
        // Leaving a body unread resets the stream, and some clients then lose the answer that they were sent.
        let discard =
            async { while let Some(Ok(_)) = poll_fn(|context| poll_chunk(&mut stream.borrow_mut(), context)).await {} };
        timeout(LINGER, discard).await;
    }
}

/// Gives the body if it is still to be sent.
fn send_head(respond: &mut SendResponse<Bytes>, answer: Answer, method: &Method) -> Option<(SendStream<Bytes>, Body)> {
    let (mut head, body) = answer.into_parts();
    // A body that was left unread costs only its own stream.
    head.headers.remove(CONNECTION);
    let now = httpdate::fmt_http_date(SystemTime::now());
    head.headers.insert(DATE, HeaderValue::try_from(now).expect("a date is ASCII"));
    if let Some(length) = body.size_hint().exact().filter(|_| head.status != StatusCode::NO_CONTENT) {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    let ended = method == Method::HEAD || body.is_end_stream();
    let stream = respond.send_response(Response::from_parts(head, ()), ended).ok()?;
    (!ended).then_some((stream, body))
}

/// Takes each piece of the body only once the last is on its way. Gives up, which resets the stream, if the client
/// leaves or makes no room for `patience`.
async fn send_body(mut stream: SendStream<Bytes>, mut body: Body, patience: Duration) -> Option<()> {
    while !body.is_end_stream() {
        let frame = match select(poll_fn(|context| stream.poll_reset(context)), body.frame()).await {
            Either::Left(_) => return None,
            Either::Right((frame, _)) => frame,
        };
        let Some(Ok(frame)) = frame else { return stream.send_data(Bytes::new(), true).ok() };
        let mut piece = frame.into_data().ok()?;
        while !piece.is_empty() {
            stream.reserve_capacity(piece.len());
            while stream.capacity() == 0 {
                timeout(patience, poll_fn(|context| stream.poll_capacity(context))).await??.ok()?;
            }
            let part = piece.split_to(stream.capacity().min(piece.len()));
            stream.send_data(part, piece.is_empty() && body.is_end_stream()).ok()?;
        }
    }
    Some(())
}
