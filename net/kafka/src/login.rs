//! Who is at the other end of a connection: by SASL, by a client certificate, or anybody on a node without authentication.
//!
//! A client may log in again on the same connection, as the same principal, before its token expires.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::StrBytes;
use weirline_broker::{Broker, ClientCertificate, Code, Connected, Context, Credentials, Problem, Watch};
use weirline_io::{Stranger, Stream};

use crate::answer::Answer;
use crate::answers::Answers;
use crate::errors::{self, Close};
use crate::request::Request;

const MECHANISMS: [(&str, Mechanism); 2] = [("PLAIN", Mechanism::Plain), ("OAUTHBEARER", Mechanism::OauthBearer)];
/// A user name that begins so names the tenant. Any other is not looked at.
const TENANT_PREFIX: &str = "tenant:";

#[derive(Clone, Copy)]
enum Mechanism {
    Plain,
    OauthBearer,
}

impl Mechanism {
    /// The token in a client's message, and the tenant if it names one.
    fn read(self, message: &[u8]) -> Option<(&str, Option<&str>)> {
        let message = str::from_utf8(message).ok()?;
        match self {
            // RFC 4616.
            Mechanism::Plain => {
                let (user, password) = message.split_once('\0')?.1.split_once('\0')?;
                Some((password, user.strip_prefix(TENANT_PREFIX)))
            }
            // RFC 7628.
            Mechanism::OauthBearer => {
                let value = |key| message.split('\x01').skip(1).find_map(|pair| pair.strip_prefix(key));
                let (scheme, token) = value("auth=")?.split_once(' ')?;
                scheme.eq_ignore_ascii_case("bearer").then(|| (token.trim(), value("tenant=")))
            }
        }
    }
}

struct Caller {
    context: Rc<Context>,
    watch: Watch,
    connected: Option<Connected>,
}

pub(crate) struct Login<'a> {
    broker: &'a Broker,
    address: SocketAddr,
    certificate: Option<ClientCertificate>,
    stranger: RefCell<Option<Stranger>>,
    /// Between a handshake and its token: the mechanism, and the handshake's version.
    begun: Cell<Option<(Mechanism, i16)>>,
    caller: RefCell<Option<Caller>>,
}

impl<'a> Login<'a> {
    pub fn new(broker: &'a Broker, stream: &Stream, address: SocketAddr, stranger: Option<Stranger>) -> Login<'a> {
        let certificate =
            stream.peer_certificates().and_then(|chain| ClientCertificate::verified_by_tls(chain.first()?));
        let (stranger, begun, caller) = (RefCell::new(stranger), Cell::default(), RefCell::default());
        Login { broker, address, certificate, stranger, begun, caller }
    }

    /// Whether it has yet to show a credential. A client with a certificate may be silent until it has something to ask.
    pub fn is_stranger(&self) -> bool {
        self.stranger.borrow().is_some() && self.certificate.is_none()
    }

    /// After version 0 of the handshake, the token comes as a frame without a header.
    pub fn awaits_bare_token(&self) -> bool {
        matches!(self.begun.get(), Some((_, 0)))
    }

    /// Fails once the caller's credential has been revoked or has expired.
    pub fn check(&self, task: &mut std::task::Context<'_>) -> Result<(), Close> {
        self.caller.borrow().as_ref().map_or(Ok(()), |caller| Ok(caller.watch.check(task)?))
    }

    /// The caller of a request. One that has not used SASL is admitted now, by what it has.
    pub async fn caller(&self) -> Result<Rc<Context>, Close> {
        if self.begun.get().is_some() {
            return Err(Close::Because("it sent a request in the middle of SASL".into()));
        }
        let known = self.caller.borrow().as_ref().map(|caller| caller.context.clone());
        match known {
            Some(context) => Ok(context),
            None => self.admit(None, None).await.map_err(|problem| match problem.code {
                Code::Unauthenticated if self.certificate.is_none() => {
                    Close::Because("it must log in with SASL PLAIN or OAUTHBEARER, or show a certificate".into())
                }
                _ => problem.into(),
            }),
        }
    }

    pub fn handshake(&self, mut request: Request, answers: &Answers) -> Result<(), Close> {
        let asked = request.decode::<SaslHandshakeRequest>()?.mechanism;
        let mechanism = MECHANISMS.iter().find(|(name, _)| asked == **name);
        self.begun.set(mechanism.map(|&(_, mechanism)| (mechanism, request.version())));
        let response = SaslHandshakeResponse::default()
            .with_error_code(mechanism.map_or(ResponseError::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(MECHANISMS.map(|(name, _)| StrBytes::from(name)).into());
        answers.send(Answer::encode(request.header.correlation_id, request.version(), &response, Default::default())?);
        mechanism.map(drop).ok_or_else(|| Close::Because("its SASL mechanism is not PLAIN or OAUTHBEARER".into()))
    }

    pub async fn authenticate(&self, mut request: Request, answers: &Answers) -> Result<(), Close> {
        let message = request.decode::<SaslAuthenticateRequest>()?.auth_bytes;
        let mut response = SaslAuthenticateResponse::default().with_error_message(None);
        let outcome = self.take_token(&message).await;
        match &outcome {
            Ok(context) => {
                let left = |at: u64| at.saturating_sub(self.broker.runtime().wall_ms()).clamp(1, i32::MAX as u64);
                response.session_lifetime_ms = context.expires_ms().map_or(0, left) as i64;
            }
            // Clients give up for good at this error. For a cause that may pass, the connection is only closed.
            Err(problem) if problem.retry_after().is_none() => {
                response.error_code = ResponseError::SaslAuthenticationFailed.code();
                response.error_message = errors::message(problem);
            }
            Err(problem) => return Err(problem.clone().into()),
        }
        answers.send(Answer::encode(request.header.correlation_id, request.version(), &response, Default::default())?);
        Ok(outcome.map(drop)?)
    }

    pub async fn take_bare_token(&self, message: &[u8], answers: &Answers) -> Result<(), Close> {
        self.take_token(message).await?;
        answers.send(Answer::bare(&[]));
        Ok(())
    }

    async fn take_token(&self, message: &[u8]) -> Result<Rc<Context>, Problem> {
        let (mechanism, _) = self.begun.take().ok_or_else(|| Problem::invalid("SASL must begin with a handshake"))?;
        let (token, tenant) =
            mechanism.read(message).ok_or_else(|| Problem::invalid("the SASL message is malformed"))?;
        self.admit(Some(token), tenant).await
    }

    async fn admit(&self, token: Option<&str>, tenant: Option<&str>) -> Result<Rc<Context>, Problem> {
        let (access, certificate, address) = (self.broker.access(), self.certificate.as_ref(), Some(self.address));
        let credentials = Credentials { token, certificate, tenant, address, operation: "kafka", traceparent: None };
        self.broker.directory().serving().await?;
        let mut context = access.admit_when_known(credentials).await?;
        if let Some(tenant) = tenant {
            context = access.enter_tenant(context, tenant, None).await?;
        }
        let is_same = |old: &Context| (old.tenant(), old.principal()) == (context.tenant(), context.principal());
        let connected = match self.caller.take() {
            Some(old) if is_same(&old.context) => old.connected,
            Some(_) => return Err(Problem::invalid("a connection cannot change its principal or its tenant")),
            None => access.quotas.connect(&context).await?,
        };
        let (watch, context) = (access.watch(&context), Rc::new(context));
        self.caller.replace(Some(Caller { context: context.clone(), watch, connected }));
        self.stranger.take();
        Ok(context)
    }
}
