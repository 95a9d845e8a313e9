//! Responses and their bodies.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use hyper::body::{Frame, SizeHint};
use serde::Serialize;

use crate::socket::Busy;

pub(crate) const JSON: &str = "application/json";

pub(crate) type Answer = Response<Body>;

pub(crate) struct Body {
    content: Content,
    /// Held until hyper has taken the whole body.
    pub busy: Option<Busy>,
}

enum Content {
    Whole(Bytes),
    /// Polled only while the client keeps up.
    Stream(LocalBoxStream<'static, Bytes>),
}

fn with_content(media_type: &'static str, content: Content) -> Answer {
    let mut answer = Response::new(Body { content, busy: None });
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    answer
}

pub(crate) fn whole(media_type: &'static str, content: impl Into<Bytes>) -> Answer {
    with_content(media_type, Content::Whole(content.into()))
}

pub(crate) fn stream(media_type: &'static str, content: LocalBoxStream<'static, Bytes>) -> Answer {
    with_content(media_type, Content::Stream(content))
}

pub(crate) fn json(value: &impl Serialize) -> Answer {
    let mut text = Vec::with_capacity(256);
    write_json(value, &mut text);
    text.push(b'\n');
    whole(JSON, text)
}

pub(crate) fn write_json(value: &impl Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("the API's types serialise to JSON");
}

/// A collection, as an object with one member, so that others can be added beside it.
pub(crate) fn list(name: &str, items: &[impl Serialize]) -> Answer {
    json(&BTreeMap::from([(name, items)]))
}

/// The answer to a PUT.
pub(crate) fn stored((resource, created): (impl Serialize, bool)) -> Answer {
    let mut answer = json(&resource);
    *answer.status_mut() = if created { StatusCode::CREATED } else { StatusCode::OK };
    answer
}

pub(crate) fn no_content() -> Answer {
    empty(StatusCode::NO_CONTENT)
}

pub(crate) fn empty(status: StatusCode) -> Answer {
    let mut answer = Response::new(Body { content: Content::Whole(Bytes::new()), busy: None });
    *answer.status_mut() = status;
    answer
}

impl Body {
    /// Empty for a stream.
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.content {
            Content::Whole(bytes) => bytes,
            Content::Stream(_) => &[],
        }
    }

    /// `None` for a stream.
    pub(crate) fn into_whole(self) -> Option<Bytes> {
        match self.content {
            Content::Whole(bytes) => Some(bytes),
            Content::Stream(_) => None,
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let chunk = match &mut self.content {
            Content::Whole(bytes) => Poll::Ready(Some(std::mem::take(bytes)).filter(|bytes| !bytes.is_empty())),
            Content::Stream(stream) => stream.poll_next_unpin(context),
        };
        chunk.map(|chunk| chunk.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.content, Content::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Stream(_) => SizeHint::default(),
        }
    }
}
