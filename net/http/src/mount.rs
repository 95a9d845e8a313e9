//! The seam for an adapter that speaks a protocol of its own below `/a2a/{agent}/`.
//!
//! Its routes stay in the table, so its requests get the same limits, origin check and admission as any other.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use http::header::HOST;
use http::uri::Authority;
use http::{Request, Response, Uri};
use weirline_broker::{Context, Problem};

use crate::answer::{self, Answer};
use crate::call::Call;
use crate::fault::{Fault, Kind};

/// A mounted adapter's answer. Its body is polled only while the client keeps up, and dropped when the client leaves.
pub type Mounted = LocalBoxFuture<'static, Result<Response<LocalBoxStream<'static, Vec<u8>>>, Problem>>;

/// It is given the admitted caller, the name in the path, and the whole request, with its URI as the client wrote it.
pub type Mount = Rc<dyn Fn(Context, String, Request<Bytes>) -> Mounted>;

pub(crate) async fn forward(call: &mut Call) -> Result<Answer, Fault> {
    call.room().wait_for_turn().await?;
    let application = call.application.clone();
    let mut request = Request::from_parts(call.head.clone(), call.json_text().await?);
    *request.uri_mut() =
        absolute(call).ok_or_else(|| Fault::new(Kind::MalformedRequest, "the request needs a valid Host"))?;
    let response = (application.mount)(call.context().clone(), call.name("agent").into_owned(), request).await?;
    let (head, body) = response.into_parts();
    let tenant = call.context().tenant();
    let body = body.then(move |piece| application.unsent.room(tenant).adopt(piece));
    let body = answer::stream(answer::JSON, body.boxed_local()).into_body();
    Ok(Response::from_parts(head, body))
}

fn absolute(call: &Call) -> Option<Uri> {
    let (headers, uri) = (&call.head.headers, &call.head.uri);
    let secure =
        call.application.tls.is_some() || headers.get("x-forwarded-proto").is_some_and(|outer| outer == "https");
    let builder = Uri::builder().scheme(if secure { "https" } else { "http" });
    let host = Authority::try_from(headers.get(HOST)?.as_bytes()).ok()?;
    builder.authority(host).path_and_query(uri.path_and_query()?.clone()).build().ok()
}
