//! Keeps web pages away from a node that only the loopback address protects.
//!
//! A page can make a browser send requests to 127.0.0.1. By DNS rebinding it can even read the answers, but then
//! `Host` is its own name. Otherwise the browser owns up in `Origin`, or for plain GETs in `Sec-Fetch-Site`.

use std::net::IpAddr;

use http::HeaderMap;
use http::header::{HOST, ORIGIN};
use http::uri::Authority;

use crate::fault::{Fault, Kind, excerpt};

/// `harmless` says that the request only reads, so that following a link to it is safe.
pub(crate) fn check(headers: &HeaderMap, allowed_hosts: &[String], harmless: bool) -> Result<(), Fault> {
    let refuse = |detail: String| Err(Fault::new(Kind::ForeignOrigin, detail));
    for host in headers.get_all(HOST) {
        if !Authority::try_from(host.as_bytes()).is_ok_and(|host| is_local(&host, allowed_hosts)) {
            let host = excerpt(host.as_bytes());
            return refuse(format!("Host {host} is not a loopback name; to use it, add it to http.allowed_hosts"));
        }
    }
    for origin in headers.get_all(ORIGIN) {
        let origin = origin.as_bytes();
        if !is_own(origin, headers) {
            return refuse(format!("a page from {} may not use a node that has no authentication", excerpt(origin)));
        }
    }
    if is_from_elsewhere(headers)
        && !(harmless && headers.get("sec-fetch-dest").is_some_and(|target| target == "document"))
    {
        return refuse("a page from another origin may not use a node that has no authentication".to_owned());
    }
    Ok(())
}

/// Whether a page of another origin has caused the request.
pub(crate) fn is_foreign(headers: &HeaderMap) -> bool {
    is_from_elsewhere(headers) || headers.get_all(ORIGIN).iter().any(|origin| !is_own(origin.as_bytes(), headers))
}

fn is_own(origin: &[u8], headers: &HeaderMap) -> bool {
    let authority = origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"));
    authority.zip(headers.get(HOST)).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host.as_bytes()))
}

fn is_from_elsewhere(headers: &HeaderMap) -> bool {
    headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none")
}

fn is_local(authority: &Authority, allowed_hosts: &[String]) -> bool {
    let host = authority.host().trim_start_matches('[').trim_end_matches(']');
    host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
        || host.strip_suffix('.').unwrap_or(host).eq_ignore_ascii_case("localhost")
        || allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(headers: &[(&'static str, &str)], harmless: bool) -> bool {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        check(&headers, &["Broker.Test".to_owned()], harmless).is_ok()
    }

    #[test]
    fn only_loopback_and_allowed_hosts_pass() {
        for host in ["127.0.0.1:7680", "127.8.0.2", "LocalHost:1", "localhost.", "[::1]:7680", "broker.test:80"] {
            assert!(passes(&[("host", host)], false), "{host}");
        }
        for host in ["example.test", "127.0.0.1.example.test", "localhost.example.test:7680", "192.0.2.1", "a b", ""] {
            assert!(!passes(&[("host", host)], true), "{host}");
        }
    }

    #[test]
    fn only_the_nodes_own_origin_passes() {
        assert!(passes(&[("host", "localhost:7680"), ("origin", "http://localhost:7680")], false));
        for origin in ["http://example.test", "http://localhost:3000", "http://localhost:7680.example.test", "null"] {
            assert!(!passes(&[("host", "localhost:7680"), ("origin", origin)], true), "{origin}");
        }
    }

    #[test]
    fn another_site_may_only_link_to_a_page_that_changes_nothing() {
        let link = [("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")];
        assert!(passes(&link, true));
        assert!(!passes(&link, false));
        assert!(!passes(&[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "image")], true));
        assert!(passes(&[("sec-fetch-site", "same-origin")], false));
    }
}
