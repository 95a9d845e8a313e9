//! What a sink may be: its URL, its secret, its headers, and the addresses that it may be at.
//!
//! No refusal repeats a URL, a secret or a header's value, any of which may be a credential.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use url::{Host, Url};
use weirline_access::{Action, Context, Scope};
use weirline_control::delivery::Subscription;
use weirline_core::Problem;
use weirline_record::time::format_rfc3339;

use crate::bounds::within;
use crate::{Settings, Sink, SinkHeaders, SinkRequest, SinkState, SinkView, SubscriptionView, Suspension};

const TEXT_BYTES: u64 = 2_048;
const HEADERS: u64 = 16;
const HEADER_NAME_BYTES: usize = 128;
const HEADER_VALUE_BYTES: u64 = 8_192;
/// The sender's own headers, and those that would change how a request is framed.
const RESERVED_HEADERS: [&str; 9] =
    ["connection", "expect", "host", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"];
const RESERVED_PREFIXES: [&str; 3] = ["ce-", "content-", "webhook-"];

pub fn checked_sink(settings: &Settings, request: SinkRequest) -> Result<Sink, Problem> {
    let SinkRequest { url, secret, mode, handshake, headers, suspended: _ } = request;
    let secret = secret.flatten();
    check_url(&url, settings.allow_private_targets)?;
    within("the length of sink.secret", secret.as_ref().map(|secret| secret.len() as u64), 1, TEXT_BYTES)?;
    if secret.as_deref().is_some_and(|secret| signing_keys(secret).is_empty()) {
        return Err(Problem::invalid("sink.secret starts with whsec_, so the rest must be the key in base64"));
    }
    let (mode, handshake) = (mode.unwrap_or_default(), handshake.unwrap_or(false));
    let headers = match headers.flatten() {
        Some(SinkHeaders::Values(given)) => checked_headers(given)?,
        Some(SinkHeaders::Names(_)) | None => BTreeMap::new(),
    };
    Ok(Sink { url, secret, mode, handshake, headers, ..Sink::default() })
}

/// What a request's sink leaves to the one before it.
pub(crate) struct Omitted {
    secret: bool,
    headers: bool,
    header_names: Vec<String>,
    /// What the caller saw, if the sink is one that a GET gave.
    suspended: Option<bool>,
}

impl Omitted {
    pub fn by(request: &SinkRequest) -> Omitted {
        let header_names = match &request.headers {
            Some(Some(SinkHeaders::Names(names))) => names.iter().map(|name| name.to_ascii_lowercase()).collect(),
            _ => Vec::new(),
        };
        let (secret, headers) = (request.secret.is_none(), request.headers.is_none());
        Omitted { secret, headers, header_names, suspended: request.suspended }
    }

    /// `sink` as the caller's, and as the successor of the sink of `existing`. `None` if that is to stay as it is.
    pub fn complete(
        self,
        mut sink: Sink,
        context: &Context,
        existing: Option<&Subscription>,
    ) -> Result<Option<Sink>, Problem> {
        let old = existing.and_then(|it| it.config.sink.as_ref());
        let same_origin = old.filter(|old| sink_origin(&old.url) == sink_origin(&sink.url));
        if sink.url == concealed(&sink.url) {
            let cut = || Problem::invalid("sink.url was cut to its origin when it was shown; give the whole URL");
            sink.url.clone_from(&same_origin.ok_or_else(cut)?.url);
        }
        for name in self.header_names {
            let unknown = || {
                Problem::invalid(
                    "a list in sink.headers keeps headers that the sink has, for a URL of the same origin; give others \
                     as an object of names and values",
                )
            };
            let value = same_origin.and_then(|old| old.headers.get(&name)).ok_or_else(unknown)?;
            sink.headers.insert(name, value.clone());
        }
        if let Some(old) = same_origin.filter(|_| self.headers) {
            sink.headers.clone_from(&old.headers);
        }
        sink.owner = context.token();
        let Some((old, health)) = old.zip(existing.map(|it| &it.sink_health)) else { return Ok(Some(sink)) };
        if self.secret {
            sink.secret.clone_from(&old.secret);
        }
        let Sink { owner, suspended, revoked, generation, lacks_secrets, .. } = *old;
        let is_unchanged = Sink { owner, suspended, revoked, generation, lacks_secrets, ..sink.clone() } == *old;
        sink.generation = generation + u64::from(health.state != SinkState::Active || health.retry_at_ms.is_some());
        Ok(Some(sink).filter(|_| !is_unchanged || self.suspended != Some(suspended)))
    }
}

/// A sink's URL, for who may not change it.
fn concealed(url: &str) -> String {
    sink_origin(url).unwrap_or_default() + "/..."
}

/// The scheme, host and port of a sink's URL, in one spelling. A sink's headers never follow it to another.
pub fn sink_origin(url: &str) -> Option<String> {
    Some(Url::parse(url).ok()?.origin().ascii_serialization())
}

impl SinkView {
    pub(crate) fn of(subscription: &Subscription) -> Option<SinkView> {
        let (sink, health) = (subscription.config.sink.as_ref()?, &subscription.sink_health);
        let suspension = match sink {
            Sink { revoked: true, .. } => Suspension::TokenRevoked,
            Sink { lacks_secrets: true, .. } => Suspension::SecretsMissing,
            _ => Suspension::Gone,
        };
        Some(SinkView {
            url: sink.url.clone(),
            mode: sink.mode,
            handshake: sink.handshake,
            signed: sink.secret.is_some(),
            headers: sink.headers.keys().cloned().collect(),
            suspended: sink.suspended,
            suspended_because: sink.suspended.then_some(suspension),
            owner: sink.owner.map(|token| token.to_string()),
            state: subscription.sink_state()?,
            last_error: health.last_error.as_ref().map(|error| error.cause.clone()),
            last_error_at: health.last_error.as_ref().map(|error| format_rfc3339(error.time_ms)),
            retry_at: health.retry_at_ms.map(format_rfc3339),
        })
    }
}

/// Many receivers take their credential in the URL, so only who may change the sink sees more than its origin.
pub(crate) fn shown_to(mut view: SubscriptionView, context: &Context) -> SubscriptionView {
    let may_change = context.may_within(Action::Subscribe, &view.topic, Scope::Subscription(&view.name));
    if let Some(sink) = view.sink.as_mut().filter(|_| !may_change) {
        sink.url = concealed(&sink.url);
    }
    view
}

/// A host's name is judged later, by the address that is dialled.
fn check_url(text: &str, allow_private: bool) -> Result<(), Problem> {
    within("the length of sink.url", Some(text.len() as u64), 1, TEXT_BYTES)?;
    let invalid = |cause: &dyn std::fmt::Display| {
        Problem::invalid(format!("sink.url must be an http or https URL, such as https://example.com/events: {cause}"))
    };
    let url = Url::parse(text).map_err(|error| invalid(&error))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid(&"it has another scheme"));
    }
    if text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(invalid(&"it holds white space or a control character"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Problem::invalid("sink.url is shown in listings, so give credentials in sink.headers instead"));
    }
    url.host().ok_or_else(|| invalid(&"it has no host"))?;
    if is_private_host(&url) && !allow_private {
        let detail = "sink.url is a private, loopback or link-local address, and webhooks.allow_private_targets is off";
        return Err(Problem::invalid(detail));
    }
    Ok(())
}

/// Whether the URL itself says that its host is not public.
pub fn is_private_host(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Ipv4(address) => is_private_address(address.into()),
        Host::Ipv6(address) => is_private_address(address.into()),
        Host::Domain(name) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
    })
}

fn checked_headers(given: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Problem> {
    within("the number of sink.headers", Some(given.len() as u64), 0, HEADERS)?;
    let mut headers = BTreeMap::new();
    for (name, value) in given {
        let name = name.to_ascii_lowercase();
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=HEADER_NAME_BYTES).contains(&name.len()) || !name.bytes().all(in_name) {
            return Err(Problem::invalid(format!(
                "each name in sink.headers must be 1 to {HEADER_NAME_BYTES} letters, digits, '-', '_' and '.'"
            )));
        }
        let field = format!("{name:?} in sink.headers");
        if RESERVED_HEADERS.contains(&&*name) || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            return Err(Problem::invalid(format!("{field} is the sender's own, and cannot be set")));
        }
        within(&format!("the length of {field}"), Some(value.len() as u64), 0, HEADER_VALUE_BYTES)?;
        if !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return Err(Problem::invalid(format!("{field} must be printable ASCII")));
        }
        if headers.insert(name, value).is_some() {
            return Err(Problem::invalid(format!("{field} is given twice")));
        }
    }
    Ok(headers)
}

/// The keys that a secret stands for; none if it is malformed.
///
/// Standard Webhooks writes a key as `whsec_` and base64. Without that prefix its libraries still decode the secret,
/// while other code takes its bytes, so both are keys where both are possible.
pub fn signing_keys(secret: &str) -> Vec<Vec<u8>> {
    let decoded = |text: &str| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok().filter(|key| !key.is_empty());
    match secret.strip_prefix("whsec_") {
        Some(encoded) => decoded(encoded).into_iter().collect(),
        None => decoded(secret).into_iter().chain([secret.as_bytes().to_vec()]).collect(),
    }
}

/// Whether `address` is anything but a host of the public internet, by IANA's special-purpose registries.
pub fn is_private_address(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_private_v4(address),
        IpAddr::V6(address) => is_private_v6(address),
    }
}

fn is_private_v4(address: Ipv4Addr) -> bool {
    // "This network", carriers' shared space, protocol assignments, benchmarking, then multicast and all above it.
    let special = matches!(
        address.octets(),
        [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..] | [224..=255, ..]
    );
    special || address.is_private() || address.is_loopback() || address.is_link_local() || address.is_documentation()
}

fn is_private_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 and 6to4 reach the IPv4 address that they hold.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_private_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        }
        // Protocol assignments such as Teredo, and documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => true,
        [first, ..] => !(0x2000..=0x3fff).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_addresses_are_not_private() {
        let private = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 127.255.0.9 169.254.0.1 172.16.0.1 \
            172.31.255.255 192.0.0.8 192.0.2.1 192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 \
            ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fd00::1 fe80::1 fec0::1 ff02::1";
        let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.0.1 172.32.0.1 198.20.0.1 223.0.0.1 \
            ::ffff:11.0.0.1 64:ff9b::b00:1 2001:200::1 2002:b00:1:: 2a00::1";
        for (addresses, expected) in [(private, true), (public, false)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_private_address(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    #[test]
    fn private_host_is_refused_however_it_is_spelt() {
        for host in ["127.1", "2130706433", "0x7f.0.0.1", "012.0.0.1", "[::ffff:7f00:1]", "LOCALHOST.", "a.localhost"] {
            let url = format!("http://{host}:8080/in");
            assert!(check_url(&url, false).unwrap_err().detail.contains("allow_private_targets"), "{url}");
            check_url(&url, true).unwrap();
        }
        check_url("https://localhost.example.com/in?a=b", false).unwrap();
    }

    #[test]
    fn refusals_repeat_no_credential() {
        let header = |name: &str, value: &str| checked_headers([(name.into(), value.into())].into()).unwrap_err();
        for (problem, cause) in [
            (check_url("https://me:hush@example.com", true).unwrap_err(), "sink.headers"),
            (check_url("ftp://example.com/hush", true).unwrap_err(), "another scheme"),
            (check_url("https://example.com/hush\n", true).unwrap_err(), "control character"),
            (header("Authorization: hush", ""), "each name"),
            (header("authorization", "hush\r\nx: y"), "printable"),
            (header("Content-Length", "hush"), "sender's own"),
            (header("Host", "hush"), "sender's own"),
        ] {
            assert!(problem.detail.contains(cause) && !problem.detail.contains("hush"), "{problem}");
        }
    }

    #[test]
    fn secret_stands_for_each_key_that_a_receiver_may_take_it_for() {
        assert_eq!(signing_keys("whsec_a2V5cw=="), [b"keys"]);
        assert_eq!(signing_keys("a2V5"), [&b"key"[..], b"a2V5"]);
        assert_eq!(signing_keys("not base64"), [b"not base64"]);
        assert!(signing_keys("whsec_not base64").is_empty() && signing_keys("whsec_").is_empty());
    }
}
