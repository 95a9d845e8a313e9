//! Drives one connection: the handshake, then its requests in order.
//!
//! Produce requests overlap. Any other begins once all before it have been answered, as in Kafka.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use kafka_protocol::messages::ApiKey;
use weirline_broker::Context;
use weirline_io::{Stranger, Stream, TcpStream, timeout, yield_if_needed};

use crate::answers::Answers;
use crate::call::{Call, Connection, SMALL_BYTES};
use crate::errors::Close;
use crate::login::Login;
use crate::request::Request;
use crate::server::Server;
use crate::socket::{Socket, Start};
use crate::{apis, produce};

/// The largest request of a client that has yet to say who it is. It leaves room for a long JWT.
const LOGIN_BYTES: usize = 32 << 10;
/// What a produce request may have beyond the largest batch, so that one which is a little too large gets its answer.
const PRODUCE_FIELDS_BYTES: usize = 1 << 20;

struct Session<'a> {
    server: &'a Server,
    connection: Connection,
    socket: Socket,
    answers: Answers,
    login: Login<'a>,
    login_deadline: Instant,
}

pub(crate) async fn serve(server: &Server, tcp: TcpStream, address: SocketAddr, stranger: Option<Stranger>) {
    let limit = Duration::from_millis(server.settings.login_timeout_ms);
    let stream = match server.shutdown.until(timeout(limit, Stream::accept(tcp, server.tls.clone()))).await.flatten() {
        Some(Ok(stream)) => stream,
        Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
            let advice = "this port needs security.protocol SSL or SASL_SSL";
            return server
                .warn(format_args!("the TLS handshake of the Kafka client {address} failed ({advice}): {error}"));
        }
        _ => return,
    };
    let session = Session {
        server,
        connection: Connection::new(address),
        login: Login::new(&server.broker, &stream, address, stranger),
        socket: Socket::new(stream),
        answers: Answers::default(),
        login_deadline: Instant::now() + limit,
    };
    if let Close::Because(cause) = session.run().await {
        server.warn(format_args!("closing the connection of the Kafka client {address}: {}", cause.escape_debug()));
    }
    let Session { answers, socket, login, .. } = session;
    drop((socket, login));
    answers.abandon().await;
}

impl Session<'_> {
    async fn run(&self) -> Close {
        let mut requests = pin!(async {
            let close = loop {
                if let Err(close) = self.next_request().await {
                    break close;
                }
                yield_if_needed().await;
            };
            self.answers.down_to(0).await;
            close
        });
        poll_fn(|task| match requests.as_mut().poll(task) {
            Poll::Pending => {
                let went_on =
                    self.login.check(task).and_then(|()| self.answers.advance(task, &self.socket, self.server));
                went_on.err().map_or(Poll::Pending, Poll::Ready)
            }
            close => close,
        })
        .await
    }

    async fn next_request(&self) -> Result<(), Close> {
        let Session { server, socket, answers, login, .. } = self;
        let start = self.next_start().await?;
        let is_login = login.awaits_bare_token()
            || matches!(
                ApiKey::try_from(start.api_key()),
                Ok(ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
            );
        if !is_login {
            check_protocol(start)?;
            let context = login.caller().await?;
            return match start.api_key() == ApiKey::Produce as i16 {
                true => self.produce(start, context).await,
                false => self.handle(start, &context).await,
            };
        }
        check_length(start, LOGIN_BYTES, "what a login may have")?;
        answers.down_to(0).await;
        let frame = socket.frame(start, None, server.settings.body_timeout()).await?;
        if login.awaits_bare_token() {
            return login.take_bare_token(&frame, answers).await;
        }
        let request = Request::parse(frame)?;
        let api = apis::of(&request)?;
        server.count_request(api.name);
        match request.key {
            ApiKey::SaslHandshake => login.handshake(request, answers),
            ApiKey::SaslAuthenticate => login.authenticate(request, answers).await,
            _ => apis::versions(api, &request).map(|answer| answers.send(answer)),
        }
    }

    async fn next_start(&self) -> Result<Start, Close> {
        let is_stranger = self.login.is_stranger();
        let limit = match is_stranger {
            true => self.login_deadline.saturating_duration_since(Instant::now()),
            false => self.server.settings.idle_timeout(),
        };
        match self.server.shutdown.until(timeout(limit, self.socket.start())).await {
            Some(Some(start)) if !limit.is_zero() => start,
            Some(_) if is_stranger => Err(Close::Because("it did not log in in time (kafka.login_timeout_ms)".into())),
            _ => Err(Close::Quietly),
        }
    }

    async fn produce(&self, start: Start, context: Rc<Context>) -> Result<(), Close> {
        let Session { server, connection, socket, answers, .. } = self;
        let broker = &server.broker;
        check_length(start, broker.limits().batch_bytes + PRODUCE_FIELDS_BYTES, "limits.batch_bytes")?;
        answers.down_to(produce::WINDOW).await;
        // Before any memory is taken, so that a tenant that waits for its quota keeps no other waiting.
        server.shutdown.until(broker.access().quotas.pace(&context)).await.ok_or(Close::Quietly)?;
        let mut memory = broker.publisher().memory(context.payer());
        let request = Request::parse(socket.frame(start, Some(&mut memory), server.settings.body_timeout()).await?)?;
        server.count_request(apis::of(&request)?.name);
        let call = Call::new(server, connection, &context, &request);
        produce::produce(&call, context.clone(), request, (memory, start.length()), answers).await
    }

    async fn handle(&self, start: Start, context: &Context) -> Result<(), Close> {
        let Session { server, connection, socket, answers, .. } = self;
        check_length(start, server.settings.request_bytes, "kafka.request_bytes")?;
        answers.down_to(0).await;
        let mut memory = server.request_memory.open(context.payer().map(|tenant| tenant.0));
        let covering = Some(&mut memory).filter(|_| start.length() > SMALL_BYTES);
        let request = Request::parse(socket.frame(start, covering, server.settings.body_timeout()).await?)?;
        server.count_request(apis::of(&request)?.name);
        let call = Call::new(server, connection, context, &request);
        // The handler runs to its end, since a client may send its last request and leave.
        let answer = match select(apis::dispatch(&call, request, (memory, start.length())), pin!(socket.closed())).await
        {
            Either::Left((answer, _)) => answer,
            Either::Right(((), answering)) => {
                connection.closed.trigger();
                answering.await
            }
        };
        answers.send(answer?);
        Ok(())
    }
}

/// Names the usual mistakes, whose first bytes would otherwise read as a huge length.
fn check_protocol(start: Start) -> Result<(), Close> {
    match start.0 {
        [0x16, 0x03, ..] => Err(Close::Because("it speaks TLS, and this node has no [tls] table".into())),
        [b'A'..=b'Z', b'A'..=b'Z', b'A'..=b'Z', ..] => {
            Err(Close::Because("it speaks HTTP, and this port is Kafka's".into()))
        }
        _ => Ok(()),
    }
}

fn check_length(start: Start, limit: usize, setting: &str) -> Result<(), Close> {
    match start.length() {
        length if length > limit => {
            Err(Close::Because(format!("its request has {length} bytes, over the limit of {limit} ({setting})")))
        }
        _ => Ok(()),
    }
}
